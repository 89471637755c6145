// Users' words only ever reach the page through textContent, or as HTML that the templates escaped.
(async () => {
"use strict";

function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (sign) => sign.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const stored = JSON.parse(document.getElementById("data").textContent);
const data = stored.packed ? await unpacked(stored.packed) : stored;
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function valueText(feature, code) {
  if (code === null) return "missing";
  if (feature.levels) return feature.levels[code];
  if (Math.abs(code) > 1.6e38) return code > 0 ? "inf" : "-inf";
  if (feature.milliseconds) return new Date(code * feature.milliseconds).toISOString().slice(0, 10);
  return String(Number.isInteger(code) ? code : Number(code.toPrecision(7)));
}

{% include "panels.js" %}

{% include "list.js" %}

{% include "what_if.js" %}

document.documentElement.classList.add("live");
startList();
startPanels();
})();
