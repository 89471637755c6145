// One feature, one pair and one row show at a time. Links and charts pick them.

const packs = [];
let wanted;

async function unpackRow(id) {
  const place = Number(/^row-(\d+)$/.exec(id)?.[1]) - data.plain_rows;
  if (!(place >= 0 && place + data.plain_rows < data.rows.length)) return null;
  const pack = Math.floor(place / data.packed_rows);
  const articles = await (packs[pack] ??= unpacked(data.packs[pack]));
  const innerHTML = articles[place % data.packed_rows];
  return byId(id) ?? byId("cards").appendChild(
    element("div", { id, innerHTML, className: "panel", tabIndex: -1 }));
}

function choose(panel) {
  for (const other of panel.parentElement.children) other.classList.toggle("chosen", other === panel);
  const [kind, number] = panel.id.split("-");
  if (kind === "feature") byId("feature-choice").value = panel.id;
  if (kind === "row") {
    markRow(Number(number));
    addWhatIf(panel, Number(number));
  }
}

async function open(id, moves = true) {
  wanted = id;
  const target = byId(id) ?? await unpackRow(id);
  if (!target || wanted !== id) return;
  if (target.classList.contains("panel")) choose(target);
  if (!moves) return;
  if (!target.hasAttribute("tabindex")) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView();
}

// As `figures._as_text`.
const asText = (word) => (word.replace(/ +$/, "") in {} ? `${word} ` : word);

// The explained rows, as rings in a dependence plot.
function rings({ player, levels }) {
  const place = data.players.findIndex(([number]) => number === player);
  if (place < 0) return [];
  const [first, ...others] = data.players[place][1];
  const feature = data.features[first];
  const lines = data.rows.map((row, number) => {
    const code = row.codes[first], text = valueText(feature, code);
    const line = { shapley: row.shapley[place], link: `row-${number}` };
    line.tip = others.length ? asText(row.name) : `${row.name}: ${feature.name} = ${text}`;
    if (levels) {
      const level = code === null ? "(missing)" : asText(text);
      line.level = !others.length && levels.includes(level) ? level : "(others)";
      return levels.includes(line.level) ? line : null;
    }
    const isPlaced = code !== null && Math.abs(code) < 1.6e38;
    return isPlaced ? { ...line, value: code * (feature.milliseconds ?? 1) } : null;
  });
  return lines.filter(Boolean);
}

// A drawn chart gives way to one that fits the width, has tooltips and takes clicks.
async function enliven(place) {
  const width = Math.min(place.clientWidth, 620);
  if (!width || place.dataset.width === String(width)) return;
  place.dataset.width = width;
  const spec = { ...structuredClone(data.specs[place.dataset.spec]), width };
  if (width < 400) spec.config.axis.labelLimit = 90;
  let renderer = "svg";
  if ("player" in spec.usermeta) {
    spec.datasets = { rows: rings(spec.usermeta) };
    if (!spec.datasets.rows.length) spec.layer = spec.layer.filter((layer) => !layer.data.name);
    if (spec.datasets.rows.length > 100) {
      renderer = "canvas";
      const mark = spec.layer.find((layer) => layer.data.name).mark;
      Object.assign(mark, { size: 14, strokeWidth: 0.7, opacity: 0.35 });
    }
  }
  const chart = element("div", { className: "chart" });
  // With `ast`, Vega interprets its expressions, as the page allows no eval.
  const embedded = await vegaEmbed(chart, spec, { actions: false, ast: true, renderer });
  if (place.dataset.width !== String(width)) return embedded.finalize();
  embedded.view.addEventListener("click", (_, item) => item?.datum?.link && open(item.datum.link));
  place.embedded?.finalize();
  place.querySelector(".chart")?.remove();
  place.embedded = embedded;
  place.classList.add("enlivened");
  place.prepend(chart);
}

function startPanels() {
  all(".panels > .panel:first-child").forEach(choose);
  byId("feature-choice")?.addEventListener("change", (event) => open(event.target.value, false));
  document.addEventListener("click", (event) => {
    const link = event.target.closest?.('a[href^="#"]');
    if (!link || event.ctrlKey || event.metaKey) return;
    // In a notebook's frame, the browser would leave for the notebook's own address.
    event.preventDefault();
    open(link.getAttribute("href").slice(1));
  });
  const follow = () => location.hash && open(location.hash.slice(1));
  addEventListener("hashchange", follow);
  follow();

  // A hidden chart has no width, so this also draws each when it is first shown.
  const sizes = new ResizeObserver((entries) => {
    if (matchMedia("print").matches) return;
    for (const { target } of entries) setTimeout(enliven, 0, target);
  });
  for (const place of all("[data-spec]")) sizes.observe(place);

  let folded = [];
  addEventListener("beforeprint", () => {
    folded = all("details:not([open])");
    for (const details of folded) details.open = true;
  });
  addEventListener("afterprint", () => folded.forEach((details) => { details.open = false; }));
}
