// Draws the heat maps of activations and gradients, and the loss-scale slider. They use a canvas, since 2,000 layers
// make 100,000 cells, which are redrawn as the slider moves.
(function heatMaps() {
  if (!document.getElementById("ranges")) return;
  const [OVERFLOWS, SUBNORMAL, FLUSHES] = [LARGEST, data.limits.normal, data.limits.flushes].map((limit) => Math.round(Math.log2(limit)));
  // Of bfloat16's range only the middle is drawn.
  const [LOW, HIGH] = [Math.max(FLUSHES - 9, -60), Math.min(OVERFLOWS + 8, 40)];
  const [LEFT, TOP, MOST_LISTED, MOST_NAMED] = [104, 18, 12, 3];
  const pointed = { activations: -1, gradients: -1 };
  const slider = document.getElementById("scale");
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name);

  function draw(canvas, kind, shift) {
    const [width, height] = [canvas.clientWidth, canvas.clientHeight];
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    const [across, down] = [(width - LEFT) / layers.length, (height - TOP) / (HIGH - LOW)];
    const top = (exponent) => TOP + (HIGH - exponent) * down;
    const [heat, bad, muted, text] = ["--heat", "--bad", "--muted", "--text"].map(colour);

    layers.forEach((layer, column) => {
      const cells = Object.entries(layer[kind]).map(([exponent, count]) => [Number(exponent) + shift, count]);
      const most = Math.log1p(Math.max(...cells.map((cell) => cell[1])));
      for (const [exponent, count] of cells) {
        const outside = layer.half && (exponent >= OVERFLOWS || exponent < FLUSHES);
        pen.fillStyle = outside ? bad : layer.half ? heat : muted;
        const strength = 0.12 + 0.88 * (Math.log1p(count) / most) ** 2;
        pen.globalAlpha = outside && exponent > 0 ? 1 : strength * (layer.half ? 1 : 0.4);
        const row = Math.min(Math.max(exponent, LOW), HIGH - 1);
        pen.fillRect(LEFT + column * across, top(row + 1), Math.max(across - (across > 6), outside ? 2 : 0.7), down);
      }
      pen.globalAlpha = 1;
      pen.textAlign = "center";
      pen.fillStyle = marker(layer) === "▲" ? bad : text;
      if (kind === "activation") pen.fillText(marker(layer), LEFT + (column + 0.5) * across, 13);
    });

    pen.strokeStyle = text;
    if (pointed[canvas.id] >= 0) pen.strokeRect(LEFT + pointed[canvas.id] * across, TOP, across, height - TOP - 1);

    pen.textAlign = "right";
    const lines = [[OVERFLOWS, LARGEST.toLocaleString("en"), []], [0, "1", [1, 5]], [SUBNORMAL, "subnormal", [5, 4]], [FLUSHES, "flushes to 0", []]];
    for (const [exponent, label, dashes] of lines.filter(([at]) => LOW <= at && at <= HIGH)) {
      pen.fillStyle = pen.strokeStyle = dashes.length ? muted : text;
      pen.setLineDash(dashes);
      pen.strokeRect(LEFT - 4, top(exponent), width, 0);
      pen.fillText(label, LEFT - 10, top(exponent) + 4);
    }
  }

  function power(scale) {
    const exponent = Math.round(Math.log2(scale));
    return exponent >= 0 && exponent <= 16 ? (2 ** exponent).toLocaleString("en") : `2^${exponent}`;
  }

  function describeScale(shift) {
    let [total, flushed] = [0, 0];
    const halves = layers.filter((layer) => layer.half);
    for (const [exponent, count] of halves.flatMap((layer) => Object.entries(layer.gradient))) {
      total += count;
      if (Number(exponent) + shift < FLUSHES) flushed += count;
    }
    const over = halves.filter((layer) => layer.gradientPeak * 2 ** shift > LARGEST).sort((first, second) => second.gradientPeak - first.gradientPeak);
    const names = over.slice(0, MOST_NAMED).map((layer) => layer.name).join(", ") + (over.length > MOST_NAMED ? " and more" : "");
    const overflows = `${over.length} ${over.length === 1 ? "layer overflows" : "layers overflow"}${names ? ` (${names})` : ""}`;
    const share = !flushed ? "0" : flushed < total / 1000 ? "<0.1" : ((100 * flushed) / total).toFixed(1);
    const counts = `${power(2 ** shift)}: ${share}% of values flush, ${overflows}.`;
    if (over.length && !(2 ** shift < data.window?.min)) {
      const [peak, fits] = [over[0].gradientPeak, 2 ** Math.floor(Math.log2(LARGEST / over[0].gradientPeak))];
      return `${counts} The largest gradient is ${amount(peak)}, and times this scale it is past the limit. ` +
        `That alone is no fault: a scaler skips the step and backs off, and at ${power(fits)} it fits.`;
    }
    if (!data.window) return counts;
    if (2 ** shift < data.window.min) return `${counts} This is below the window, so gradients are wrong.`;
    if (2 ** shift > data.window.max) return `${counts} This is above the window, so the scaler backs off.`;
    return `${counts} This is inside the window${flushed ? ": what flushes is too small to change a gradient" : ""}.`;
  }

  function markSlider() {
    const place = (scale) => (100 * (Math.log2(scale) - slider.min)) / (slider.max - slider.min);
    const marks = [];
    if (data.window) {
      const [left, right] = [place(data.window.min), place(data.window.max)];
      Object.assign(document.getElementById("window").style, { left: `${left}%`, width: `${right - left}%` });
      marks.push(`The band is the window, ${power(data.window.min)} to ${power(data.window.max)}.`);
    }
    if (data.scale) {
      Object.assign(document.getElementById("start").style, { left: `${place(data.scale)}%`, width: "2px" });
      marks.push(`The line is the scaler's own, ${power(data.scale)}.`);
    }
    document.getElementById("marks").textContent = marks.join(" ");
  }

  function drawGradients() {
    draw(document.getElementById("gradients"), "gradient", slider.valueAsNumber);
    document.getElementById("effect").textContent = describeScale(slider.valueAsNumber);
  }

  function drawBoth() {
    draw(document.getElementById("activations"), "activation", 0);
    drawGradients();
  }

  const marked = layers.filter(marker).sort((first, second) => second.peak - first.peak);
  const list = document.getElementById("crossing");
  for (const layer of marked.slice(0, MOST_LISTED)) {
    list.append(element("li", layer.peak > LARGEST ? "over" : "", `${marker(layer)} `));
    list.lastChild.append(nameOf(layer), ` ${amount(layer.peak)}`);
  }
  if (marked.length > MOST_LISTED) list.append(element("li", "", `and ${marked.length - MOST_LISTED} more`));

  function pointAt(canvas, column) {
    const layer = layers[column];
    if (!layer || pointed[canvas.id] === column) return;
    pointed[canvas.id] = column;
    const gradient = layer.gradientPeak === null ? "no gradient" : `gradient peak ${amount(layer.gradientPeak)}, before the loss scale`;
    const peak = canvas.id === "gradients" ? gradient : `activation peak ${amount(layer.peak)}`;
    canvas.title = document.getElementById(`${canvas.id}-pointed`).textContent = `${layer.name} (${layer.type}): ${peak}`;
    drawBoth();
  }

  function showInTree(canvas) {
    if (pointed[canvas.id] < 0) return;
    const search = document.getElementById("search");
    search.value = layers[pointed[canvas.id]].name;
    search.dispatchEvent(new Event("input"));
    search.focus();
  }

  for (const canvas of document.querySelectorAll("canvas")) {
    canvas.addEventListener("mousemove", (event) =>
      pointAt(canvas, Math.floor(((event.offsetX - LEFT) / (canvas.clientWidth - LEFT)) * layers.length)));
    // The browser would bring the canvas into view, and leave its readout above the window's edge.
    canvas.addEventListener("focus", () => canvas.matches(":focus-visible") && canvas.parentElement.scrollIntoView({ block: "nearest" }));
    canvas.addEventListener("click", () => showInTree(canvas));
    canvas.addEventListener("keydown", (event) => {
      const at = pointed[canvas.id];
      const column = { ArrowLeft: Math.max(at - 1, 0), ArrowRight: at + 1, Home: 0, End: layers.length - 1 }[event.key];
      if (column === undefined && event.key !== "Enter") return;
      event.preventDefault();
      if (column === undefined) showInTree(canvas);
      else pointAt(canvas, column);
    });
  }
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-layer]");
    if (!link) return;
    event.preventDefault();
    const canvas = document.getElementById(link.closest("#errors") ? "gradients" : "activations");
    pointAt(canvas, columns.get(link.dataset.layer));
    canvas.focus({ preventScroll: true });
    canvas.parentElement.scrollIntoView({ block: "center" });
  });
  markSlider();
  slider.value = Math.round(Math.log2(data.scale ?? data.window?.suggested ?? 1));
  // After Back, the browser may put the thumb where it was left.
  addEventListener("pageshow", drawGradients);
  slider.addEventListener("input", drawGradients);
  addEventListener("resize", drawBoth);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawBoth);
  drawBoth();
})();
