
(function moduleTree() {
  const search = document.getElementById("search");
  const children = new Map(data.modules.map((module) => [module.name, []]));
  const parentOf = (name) => name.slice(0, Math.max(name.lastIndexOf("."), 0));
  const roots = [];
  for (const module of data.modules) {
    const siblings = module.name ? children.get(parentOf(module.name)) : null;
    (siblings ?? roots).push(module);
  }

  function describe(row, module, name) {
    row.append(nameOf(module, name), element("span", "muted", module.type));
    if (module.precision !== "fp16") row.append(element("span", "fp32", module.precision));
    if (module.peak === null) return row;
    const isPast = module.peak > LARGEST;
    // A module with no finding may hold such a value in FP32, or only pass on another layer's.
    const note = !isPast || marker(module) ? "" : module.half ? ", past the limit" : ", past the limit but in FP32";
    const tone = isPast && (module.half || marker(module)) ? "over" : marker(module) || isPast ? "" : "muted";
    row.append(" ", element("span", `peak ${tone}`, `${marker(module)} activation peak ${amount(module.peak)}${note}`));
    return row;
  }

  // Builds a module's subtree. A branch starts open if it leads to a marked module or one that the map changes.
  function build(module) {
    const name = module.name.slice(module.name.lastIndexOf(".") + 1);
    const below = children.get(module.name).map(build);
    const notable = module.precision !== "fp16" || Boolean(marker(module));
    if (!below.length) return { node: describe(element("div", "leaf", ""), module, name), notable };
    const node = document.createElement("details");
    node.append(describe(document.createElement("summary"), module, name), ...below.map((each) => each.node));
    const leads = below.some((each) => each.notable);
    node.open = !module.name || (leads && module.precision !== "fp32");
    return { node, notable: notable || leads };
  }

  const whole = roots.map((module) => build(module).node);
  function show() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = data.modules.filter((module) =>
      words.every((word) => `${module.name} ${module.type} ${module.precision}`.toLowerCase().includes(word)));
    const rows = words.length ? found.map((module) => describe(element("div", "leaf", ""), module, module.name)) : whole;
    document.getElementById("tree").replaceChildren(...rows);
    document.getElementById("matches").textContent = `${found.length} of ${data.modules.length}`;
  }
  search.addEventListener("input", show);
  // After Back, the browser puts the filter's text back, and sends no input event.
  addEventListener("pageshow", show);
  show();
})();
