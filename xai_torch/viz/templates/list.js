// The list of explained rows: search, filters, sorting and pages.

const PAGE_ROWS = 10;
const list = { matches: [], page: 0, key: null, direction: 1, chosen: 0 };
const collator = new Intl.Collator("en", { numeric: true });
const cellOf = (row, key) => (key.startsWith("cohort-") ? row.cohorts[key.slice(7)] : row[key]);

function haystack(row) {
  if (row.haystack === undefined) {
    const values = (row.codes ?? []).map((code, j) =>
      `${data.features[j].name}=${valueText(data.features[j], code)}`);
    const shown = (row.codes ?? []).map((code, j) => valueText(data.features[j], code));
    const texts = [row.name, row.decision, row.leader, row.words, ...row.cohorts, ...shown];
    row.haystack = texts.filter(Boolean).join("\n").toLowerCase();
    row.values = `\n${values.join("\n").toLowerCase()}\n`;
  }
  return row.haystack;
}

// `age = 31` asks for one feature's value. Other words may each stand anywhere in the row.
function searcher(query) {
  const words = query.split(/\s+/), exact = `\n${query.replace(/\s*=\s*/g, "=")}\n`;
  const hasWords = query.includes("=")
    ? (text) => text.includes(query) : (text) => words.every((word) => text.includes(word));
  return (row) => !query || hasWords(haystack(row)) || row.values.includes(exact);
}

function filterList() {
  const query = byId("search").value.trim().toLowerCase(), isFound = searcher(query);
  const choices = all("[data-filter]").filter((select) => select.selectedIndex > 0);
  const least = byId("least").valueAsNumber, most = byId("most").valueAsNumber;
  const mustDisagree = byId("disagree")?.checked;
  list.matches = [...data.rows.keys()].filter((number) => {
    const row = data.rows[number];
    return !(row.score < least || row.score > most || (mustDisagree && !row.disagrees))
      && choices.every((select) => cellOf(row, select.dataset.filter) === select.value)
      && isFound(row);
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
