"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const FP16_MAX = data.limits.largest;

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function amount(value) {
  return value >= 1000 && value < 1e9 ? Math.round(value).toLocaleString("en") : value.toPrecision(3);
}

function marker(module) {
  return !module.half || module.peak <= FP16_MAX / data.limits.headroom ? "" : module.peak > FP16_MAX ? "▲" : "△";
}

// Canvas, not SVG: 2,000 layers make 100,000 cells, redrawn as the slider moves.
(function heatMaps() {
  if (!document.getElementById("ranges")) return;
  const layers = data.modules.filter((module) => module.layer && module.peak !== null);
  const [OVERFLOWS, SUBNORMAL, FLUSHES] = [FP16_MAX, data.limits.normal, data.limits.flushes].map((limit) => Math.round(Math.log2(limit)));
  const [LOW, HIGH] = [FLUSHES - 9, OVERFLOWS + 8];
  const [LEFT, TOP, MOST_LISTED] = [104, 18, 12];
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

    pen.textAlign = "right";
    const lines = [[OVERFLOWS, FP16_MAX.toLocaleString("en"), []], [0, "1", [1, 5]], [SUBNORMAL, "subnormal", [5, 4]], [FLUSHES, "flushes to 0", []]];
    for (const [exponent, label, dashes] of lines) {
      pen.fillStyle = pen.strokeStyle = dashes.length ? muted : text;
      pen.setLineDash(dashes);
      pen.strokeRect(LEFT - 4, top(exponent), width, 0);
      pen.fillText(label, LEFT - 10, top(exponent) + 4);
    }
  }

  function describeScale(shift) {
    let [total, flushed, overflowing] = [0, 0, 0];
    for (const layer of layers.filter((each) => each.half)) {
      const cells = Object.entries(layer.gradient).map(([exponent, count]) => [Number(exponent) + shift, count]);
      for (const [exponent, count] of cells) {
        total += count;
        if (exponent < FLUSHES) flushed += count;
      }
      if (cells.some(([exponent]) => exponent >= OVERFLOWS)) overflowing += 1;
    }
    const share = total ? ((100 * flushed) / total).toFixed(1) : "0.0";
    return `2^${shift}: ${share}% of values flush, ${overflowing} ${overflowing === 1 ? "layer overflows" : "layers overflow"}`;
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
    list.append(element("li", layer.peak > FP16_MAX ? "over" : "", `${marker(layer)} ${layer.name} ${amount(layer.peak)}`));
  }
  if (marked.length > MOST_LISTED) list.append(element("li", "", `and ${marked.length - MOST_LISTED} more`));

  for (const canvas of document.querySelectorAll("canvas")) {
    canvas.addEventListener("mousemove", (event) => {
      const layer = layers[Math.floor(((event.offsetX - LEFT) / (canvas.clientWidth - LEFT)) * layers.length)];
      if (!layer) return;
      canvas.title = `${layer.name} (${layer.type}) peaks at ${amount(layer.peak)}`;
      document.getElementById("pointed").textContent = canvas.title;
    });
  }
  slider.value = Math.round(Math.log2(data.scale ?? 65536));
  slider.addEventListener("input", drawGradients);
  addEventListener("resize", drawBoth);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawBoth);
  drawBoth();
})();
