// The list of explained rows: search, filters, sorting and pages.

const PAGE_ROWS = 10, PRINTED_ROWS = 500;
const list = { matches: [], page: 0, key: null, direction: 1, chosen: 0 };
const collator = new Intl.Collator("en", { numeric: true });
const cellOf = (row, key) => (key.startsWith("cohort-") ? row.cohorts[key.slice(7)] : row[key]);

const linesOf = (texts) => `\n${texts.filter(Boolean).join("\n").toLowerCase()}\n`;

function haystack(row) {
  if (row.haystack === undefined) {
    const shown = (row.codes ?? []).map((code, j) => valueText(data.features[j], code));
    row.haystack = linesOf([row.name, row.decision, row.leader, row.words, ...row.cohorts, ...shown]);
  }
  return row.haystack;
}

// The pattern of `text` as a whole value, as a whole word, and as any part of one.
function patterns(text) {
  const literal = text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  return [`\n${literal}\n`, `(?<![\\p{L}\\p{N}])${literal}(?![\\p{L}\\p{N}])`, literal]
    .map((source) => new RegExp(source, "u"));
}

// Whether a row or a known level has it, so that `male` never finds `female`.
function occurs(pattern) {
  list.levels ??= linesOf(data.features.flatMap((feature) => Object.values(feature.levels ?? {})));
  return pattern.test(list.levels) || data.rows.some((row) => pattern.test(haystack(row)));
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
const FIRST_BOUND = /^(.+?)\s*(<=|>=|[<>≥≤])\s*(.+)$/;
const MIRRORED = { "<": ">", "<=": ">=", "≤": ">=", ">": "<", ">=": "<=", "≥": "<=" };
const MISSING = /^\(missing\)$/;
const QUOTED = /^["'“](.*)["'”]$/;
const numberOf = (text) => (text.trim()
  ? Number(text.replace(/,(?=\d{3})/g, "").replace("−", "-").replace(/^(-?)inf$/, "$1Infinity")) : NaN);
const timeOf = (text) => (/^\d{4}-\d\d-\d\d($| \d\d:)/.test(text)
  ? Date.parse(text.replace(" ", "T") + (/ [\d:.]+$/.test(text) ? "Z" : "")) : NaN);
const both = (first, second) => first && second && first.map((holds, i) => holds && second[i]);
const either = (first, second) => first && second && first.map((holds, i) => holds || second[i]);

// What can be compared: each column's name, and each row's value as the page writes it.
function searchColumns() {
  const lower = (read) => data.rows.map((row) => String(read(row)).toLowerCase());
  return list.columns ??= [
    ...data.features.map((feature, j) => ({
      ...feature, j, read: () => lower((row) => valueText(feature, row.codes[j])) })),
    ...data.cohorts.map((name, k) => ({
      name, levels: {}, read: () => lower((row) => row.cohorts[k].replace(MISSING, "missing")) })),
    ...data.name_columns.map((name) => ({ name, levels: {}, isName: true, read: () => lower((row) => row.name) })),
    ...all("#list [data-sort=decision]").map((heading) => ({
      name: heading.textContent, levels: {}, read: () => lower((row) => row.decision) })),
    ...all("#list [data-sort=shown]").map((heading) => ({
      name: heading.textContent, levels: {}, read: () => lower((row) => row.score) })),
  ];
}

// For each row, whether its value stands so to the `written` one. Null if that cannot be told.
function compared(column, sign, written) {
  const texts = column.texts ??= column.read();
  column.known ??= new Set([...texts, "missing", ...Object.values(column.levels ?? {}).map((one) => one.toLowerCase())]);
  const value = column.known.has(written) ? written : written.replace(QUOTED, "$1").replace(MISSING, "missing");
  const amount = column.milliseconds ? timeOf(value) / column.milliseconds : numberOf(value);
  const isOrdered = !Number.isNaN(amount) && (!column.levels || [...column.known].some((text) => !Number.isNaN(numberOf(text))));
  if (!isOrdered && (/[<>]/.test(sign) || !column.known.has(value))) return null;
  return texts.map((text, i) => {
    const code = column.levels || /inf$|^missing$/.test(text) ? numberOf(text) : data.rows[i].codes[column.j];
    // A reason is written with more digits than a row is, and the row's may be float32.
    const isSame = text === value || (!column.milliseconds && !column.levels && code === Math.fround(amount));
    return COMPARISONS[sign](isSame ? 0 : code - amount);
  });
}

// `read` of the whole text, or else the readings of its parts between separators, joined.
function parsed(text, separator, read, join) {
  const cuts = [...text.matchAll(separator)], known = new Map();
  const from = (start) => {
    if (known.has(start)) return known.get(start);
    let found = read(text.slice(start));
    for (const cut of cuts.filter(({ index }) => index > start)) {
      if (found) break;
      const first = read(text.slice(start, cut.index));
      found = first && join(first, from(cut.index + cut[0].length));
    }
    known.set(start, found);
    return found;
  };
  return from(0);
}

// What follows a column's name: `> 60`, `is own or free`, or `is any level but rent, or missing`.
function condition(column, text) {
  const parts = SIGN.exec(text);
  if (!parts) {
    // As a row's heading has it: `Row 295`.
    const holds = column.isName && /^[\s#:]/.test(text) && compared(column, "=", text.replace(/^[\s#:]+/, ""));
    return holds && holds.includes(true) ? holds : null;
  }
  const sign = SPELLINGS[parts[1]] ?? parts[1], missing = compared(column, "=", "missing");
  // A page holds no row with a value that it calls rare.
  const equals = (one) => compared(column, "=", one)
    ?? (/^[\d,]+ rare values?$/.test(one) ? missing.map(() => false) : null);
  const among = (values) => parsed(values, / or /g, equals, either);
  const [, rest, orMissing] = /^(.*?)(,? or missing)?$/.exec(parts[2]);
  const anyLevel = /^any level(?: but (.+))?$/.exec(rest);
  let holds;
  if (sign === "=" && anyLevel) holds = (anyLevel[1] ? among(anyLevel[1]) : missing)?.map((is, i) => !is && !missing[i]);
  else if (sign === "=") return among(parts[2]);
  else if (sign === "!=") return among(parts[2])?.map((is) => !is);
  else holds = compared(column, sign, rest);
  return orMissing ? either(holds, missing) : holds;
}

// One condition as a reason writes it, which may be `18 <= age <= 30` or a group's.
function comparison(query) {
  const bound = FIRST_BOUND.exec(query);
  for (const column of searchColumns()) {
    const name = column.name.toLowerCase();
    let holds = query.startsWith(name) && condition(column, query.slice(name.length));
    if (!holds && bound?.[3].startsWith(name)) {
      const rest = bound[3].slice(name.length), orMissing = rest.endsWith(" or missing") ? " or missing" : "";
      holds = condition(column, `${MIRRORED[bound[2]]} ${bound[1]}${orMissing}`);
      if (rest !== orMissing) holds = both(holds, condition(column, rest));
    }
    if (holds) return holds;
  }
  const group = /^[^(=<>]+ \((.+)\)$/.exec(query);
  return group && comparisons(group[1]);
}

const comparisons = (query) => parsed(query, /,\s+|\s+and\s+/g, comparison, both);

// Conditions may be joined by `and`, commas or `or`. Other words may each stand anywhere in the row.
function searcher(query) {
  const holds = parsed(query, /\s+or\s+/g, comparisons, either);
  if (holds) return { isFound: (number) => holds[number] };
  if (!query) return { isFound: () => true };
  const names = new Set(query.split(/\s*,\s+|\s+or\s+/));
  list.names ??= new Set(data.rows.map((row) => row.name.toLowerCase()));
  if (names.size > 1 && [...names].every((name) => list.names.has(name))) {
    return { isFound: (number) => names.has(data.rows[number].name.toLowerCase()) };
  }
  const isValue = occurs(patterns(query)[0]), hasSign = !isValue && /[=<>≠≥≤]/.test(query);
  const wanted = (isValue || hasSign ? [query] : query.split(/\s+/)).map((word) => patterns(word).find(occurs));
  const advice = data.features.length
    ? " That was searched for as plain text. To compare, write a feature's whole name, one of = != < <= > >=, and a number, a date or one of its values."
    : " That was searched for as plain text, as this page holds no values to compare.";
  return {
    isFound: (number) => wanted.every((pattern) => pattern?.test(haystack(data.rows[number]))),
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
  markPrinted();
}

function showPage(page, size = PAGE_ROWS) {
  list.page = page;
  const first = page * size, shown = list.matches.slice(first, first + size);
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
  byId("cards").hidden = !list.matches.length;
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
  // Paper has no button for the next page.
  let onScreen = null;
  addEventListener("beforeprint", () => {
    onScreen ??= list.page;
    showPage(0, PRINTED_ROWS);
  });
  addEventListener("afterprint", () => {
    showPage(onScreen ?? list.page);
    onScreen = null;
  });
  byId("previous").onclick = () => showPage(list.page - 1);
  byId("next").onclick = () => showPage(list.page + 1);
  byId("list").tBodies[0].addEventListener("click", (event) => {
    if (!event.target.closest("a")) open(`row-${event.target.closest("tr").dataset.row}`, false);
  });
  filterList();
}
