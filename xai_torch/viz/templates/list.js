// The list of explained rows: search, filters, sorting and pages.

const PAGE_ROWS = 10;
const list = { matches: [], page: 0, key: null, direction: 1, chosen: 0 };
const collator = new Intl.Collator("en", { numeric: true });
const cellOf = (row, key) => (key.startsWith("cohort-") ? row.cohorts[key.slice(7)] : row[key]);

function haystack(row) {
  if (row.haystack === undefined) {
    const shown = (row.codes ?? []).map((code, j) => valueText(data.features[j], code));
    const texts = [row.name, row.decision, row.leader, row.words, ...row.cohorts, ...shown];
    row.haystack = texts.filter(Boolean).join("\n").toLowerCase();
  }
  return row.haystack;
}

// Each takes the sign of a row's value less the one that is asked for.
const COMPARISONS = {
  "=": (sign) => sign === 0,
  "!=": (sign) => sign !== 0,
  ">": (sign) => sign > 0,
  ">=": (sign) => sign >= 0,
  "<": (sign) => sign < 0,
  "<=": (sign) => sign <= 0,
};
const SPELLINGS = { "==": "=", is: "=", "is not": "!=", "≠": "!=", "≥": ">=", "≤": "<=" };
const SIGN = /^\s*(<=|>=|!=|==|[=<>≠≥≤]|is not(?= )|is(?= ))\s*(.+)$/;
const numberOf = (text) => (text.trim() ? Number(text.replace(/,(?=\d{3})/g, "").replace("−", "-")) : NaN);

// What can be compared: each column's name, and each row's value as the page writes it.
function searchColumns() {
  const lower = (read) => data.rows.map((row) => String(read(row)).toLowerCase());
  return [
    ...data.features.map((feature, j) => ({
      ...feature, texts: () => lower((row) => valueText(feature, row.codes[j])) })),
    ...data.cohorts.map((name, k) => ({ name, levels: {}, texts: () => lower((row) => row.cohorts[k]) })),
  ];
}

// For each row, whether `age > 60` or `housing = "rent"` holds. Null if it cannot be told.
function comparison(query) {
  for (const column of searchColumns()) {
    const name = column.name.toLowerCase();
    const parts = query.startsWith(name) && SIGN.exec(query.slice(name.length));
    if (!parts) continue;
    const sign = SPELLINGS[parts[1]] ?? parts[1], texts = column.texts();
    const known = [...texts, "missing", ...Object.values(column.levels ?? {}).map((one) => one.toLowerCase())];
    const written = known.includes(parts[2]) ? parts[2] : parts[2].replace(/ or missing$/, "");
    const value = known.includes(written) ? written : written.replace(/^["'“](.*)["'”]$/, "$1");
    const isDate = column.milliseconds && /^\d{4}-\d\d-\d\d$/.test(value);
    const amount = isDate ? Date.parse : numberOf;
    const isOrdered = !Number.isNaN(amount(value)) && known.some((text) => !Number.isNaN(amount(text)));
    if (!isOrdered && !(sign.endsWith("=") && !/[<>]/.test(sign) && known.includes(value))) continue;
    return texts.map((text) => (text === "missing" && written !== parts[2])
      || COMPARISONS[sign](text === value ? 0 : amount(text.replace(/^(-?)inf$/, "$1Infinity")) - amount(value)));
  }
  return null;
}

// Comparisons may be joined by `and`. Other words may each stand anywhere in the row.
function searcher(query) {
  const whole = comparison(query), parts = whole ? [whole] : query.split(/\s+and\s+/).map(comparison);
  if (parts.every(Boolean)) return { isFound: (number) => parts.every((holds) => holds[number]) };
  const hasSign = /[=<>≠≥≤]/.test(query), words = hasSign ? [query] : query.split(/\s+/);
  const advice = data.features.length
    ? " That was searched for as plain text. To compare, write a feature's whole name, one of = != < <= > >=, and a number, a date or one of its values."
    : " That was searched for as plain text, as this page holds no values to compare.";
  return {
    isFound: (number) => !query || words.every((word) => haystack(data.rows[number]).includes(word)),
    advice: hasSign ? advice : "",
  };
}

// A printer gets the first matches, in full, and the open row.
async function markPrinted() {
  const { matches } = list, isAll = matches.length === data.rows.length;
  const numbers = (isAll ? [...data.rows.keys()] : matches).slice(0, data.plain_rows);
  const words = byId("search").value.trim(), ids = new Set(numbers.map((number) => `row-${number}`));
  byId("printed").textContent = (words ? `Searched for: ${words}. ` : "")
    + (numbers.length < matches.length ? `The first ${numbers.length} follow in full.` : "");
  const mark = () => all("#cards > .panel").forEach((one) => one.classList.toggle("printed", ids.has(one.id)));
  mark();
  await Promise.all([...ids].filter((id) => !byId(id)).map(unpackRow));
  if (list.matches === matches) mark();
}

function filterList() {
  const query = byId("search").value.trim().toLowerCase(), { isFound, advice } = searcher(query);
  list.advice = advice ?? "";
  const choices = all("[data-filter]").filter((select) => select.selectedIndex > 0);
  const least = byId("least").valueAsNumber, most = byId("most").valueAsNumber;
  const mustDisagree = byId("disagree")?.checked;
  list.matches = [...data.rows.keys()].filter((number) => {
    const row = data.rows[number];
    return !(row.score < least || row.score > most || (mustDisagree && !row.disagrees))
      && choices.every((select) => cellOf(row, select.dataset.filter) === select.value)
      && isFound(number);
  });
  const nameRank = (row) => {
    const name = row.name.toLowerCase();
    return name === query ? 0 : name.includes(query) ? 1 : 2;
  };
  const compare = (a, b) => {
    if (!list.key) return query ? nameRank(a) - nameRank(b) : 0;
    if (list.key === "shown") return a.score - b.score;
    return collator.compare(cellOf(a, list.key), cellOf(b, list.key));
  };
  list.matches.sort((a, b) => list.direction * compare(data.rows[a], data.rows[b]));
  showPage(0);
  if (list.matches.length) open(`row-${list.matches[0]}`, false);
  byId("cards").hidden = !list.matches.length;
  markPrinted();
}

function showPage(page) {
  list.page = page;
  const first = page * PAGE_ROWS, shown = list.matches.slice(first, first + PAGE_ROWS);
  const keys = all("#list [data-sort]").map((heading) => heading.dataset.sort).slice(1);
  byId("list").tBodies[0].replaceChildren(...shown.map((number) => {
    const row = data.rows[number];
    const name = element("th", { scope: "row" }, element("a", { href: `#row-${number}` }, row.name));
    const line = element("tr", {}, name, ...keys.map((key) => element("td", {}, cellOf(row, key))));
    line.dataset.row = number;
    return line;
  }));
  const count = (number) => number.toLocaleString("en"), total = data.rows.length;
  const among = list.matches.length < total ? ` that match, among ${count(total)}` : "";
  byId("count").textContent = shown.length
    ? `${count(first + 1)} to ${count(first + shown.length)} of ${count(list.matches.length)}${among}`
    : `None of the ${count(total)} matches.`;
  if (list.advice) byId("count").append(shown.length ? "." : "", list.advice);
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE_ROWS >= list.matches.length;
  byId("previous").hidden = byId("next").hidden = total <= PAGE_ROWS;
  markRow(list.chosen);
}

function markRow(number) {
  list.chosen = number;
  byId("cards").hidden = false;
  for (const line of all("#list tbody tr")) {
    line.setAttribute("aria-current", line.dataset.row === String(number));
  }
}

function startList() {
  if (!byId("list")) return;
  for (const select of all("[data-filter]")) {
    const values = new Set(data.rows.map((row) => cellOf(row, select.dataset.filter)));
    values.delete("");
    select.append(...[...values].sort(collator.compare).map((value) => new Option(value, value)));
  }
  const headings = all("#list [data-sort]");
  for (const heading of headings) {
    const onclick = () => {
      list.direction = list.key === heading.dataset.sort ? -list.direction : 1;
      list.key = heading.dataset.sort;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", list.direction > 0 ? "ascending" : "descending");
      filterList();
    };
    heading.replaceChildren(element("button", { type: "button", onclick }, heading.textContent));
  }
  byId("filters").addEventListener("input", filterList);
  byId("search").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && list.matches.length) open(`row-${list.matches[0]}`);
  });
  byId("previous").onclick = () => showPage(list.page - 1);
  byId("next").onclick = () => showPage(list.page + 1);
  byId("list").tBodies[0].addEventListener("click", (event) => {
    if (!event.target.closest("a")) open(`row-${event.target.closest("tr").dataset.row}`, false);
  });
  filterList();
}
