"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const LARGEST = data.limits.largest;
// The modules that have a column in the heat maps, in order.
const layers = document.getElementById("ranges") ? data.modules.filter((module) => module.layer && module.peak !== null) : [];
const columns = new Map(layers.map((layer, column) => [layer.name, column]));

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// A module's name as an element that may wrap after a dot. It links to the module's heat-map column, if it has one.
function nameOf(module, shown = module.name) {
  const code = element("code", "", "");
  for (const part of (shown || "(whole model)").split(/(?<=\.)/)) code.append(part, document.createElement("wbr"));
  if (!columns.has(module.name)) return code;
  const link = Object.assign(document.createElement("a"), { href: "#ranges" });
  link.dataset.layer = module.name;
  link.append(code);
  return link;
}

function amount(value) {
  return value >= 1000 && value < 1e9 ? Math.round(value).toLocaleString("en") : value.toPrecision(3);
}

// ▲ for a module with a finding that is past the format's limit, and △ for one that is near it.
function marker(module) {
  return !module.marked || module.peak <= LARGEST / data.limits.headroom ? "" : module.peak > LARGEST ? "▲" : "△";
}

