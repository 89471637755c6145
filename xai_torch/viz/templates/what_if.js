// A changed row's output, from the model or the surrogate's tables. A missing value is null.

const FIRST_CONTROLS = 6;
const sigmoid = (x) => 1 / (1 + Math.exp(-x));

function logSoftmax(sums) {
  const top = Math.max(...sums);
  const whole = top + Math.log(sums.reduce((total, sum) => total + Math.exp(sum - top), 0));
  return sums.map((sum) => sum - whole);
}

const LINKS = {
  identity: (sums) => sums,
  exp: (sums) => sums.map(Math.exp),
  sigmoid: (sums) => sums.map(sigmoid),
  softplus: (sums) => sums.map((sum) => Math.max(sum, 0) + Math.log1p(Math.exp(-Math.abs(sum)))),
  log_softmax: logSoftmax,
};

const levelSlot = (code, count) => (code === null ? count + 1 : Math.min(code, count));

// As `TreeEnsemble.child`.
function goesRight(trees, node, codes) {
  const feature = trees.feature[node], code = codes[feature], start = trees.level_start[node];
  if (start > 0) return trees.level_right[start + levelSlot(code, trees.level_counts[feature])];
  return code === null ? trees.missing_right[node] : code > (trees.threshold[node] ?? Infinity);
}

function treeOutputs(trees, codes) {
  const sums = [...trees.base];
  trees.roots.forEach((node, tree) => {
    while (trees.branches[node][0] !== node) {
      node = trees.branches[node][Number(goesRight(trees, node, codes))];
    }
    trees.value[node].forEach((value, k) => { sums[trees.first_output[tree] + k] += value; });
  });
  return LINKS[trees.link](sums.map((sum) => sum / trees.divisor));
}

// As in models/arithmetic.py and models/dense.py.
const STEPS = {
  add: (x, value) => x + value,
  multiply: (x, value) => x * value,
  divide: (x, value) => x / value,
  at_least: Math.max,
  at_most: Math.min,
  single: Math.fround,
  snap: (x, radius) => (Math.abs(x) <= radius ? 0 : x),
  blank: (x, value) => (x === value ? NaN : x),
  fill: (x, value) => (Number.isNaN(x) ? value : x),
  flag: (x) => Number(Number.isNaN(x)),
  above: (x, value) => (Number.isNaN(x) ? x : Number(x > value)),
  equals: (x, value) => (Number.isNaN(x) ? x : Number(Math.trunc(x) === value)),
  square: (x) => x * x,
};
const ACTIVATIONS = { identity: (x) => x, logistic: sigmoid, tanh: Math.tanh, relu: (x) => Math.max(x, 0) };

function denseOutputs(net, codes) {
  const plus = (sums, weights, x) => sums.map((sum, k) => sum + x * weights[k]);
  let sums = net.bias;
  for (const share of net.shares) {
    share.features.forEach((feature, i) => {
      const code = codes[feature];
      if (share.table) {
        sums = plus(sums, share.table[share.starts[i] + levelSlot(code, share.counts[i])], 1);
      } else {
        const x = share.kinds.reduce(
          (value, kind, step) => STEPS[kind](value, Number(share.constants[step][i])), code ?? NaN);
        sums = plus(sums, share.weight[i], x);
      }
    });
  }
  for (const { weight, bias } of net.layers) {
    sums = sums.reduce((next, x, i) => plus(next, weight[i], ACTIVATIONS[net.activation](x)), bias);
  }
  return LINKS[net.link](sums);
}

// The nodes around a value and their weights, as `locate`. The last node is for a missing value.
function neighbours({ knots, is_category }, code) {
  if (code === null || (is_category && code >= knots.length)) return [[knots.length, 1]];
  const upper = knots.findIndex((knot) => knot > code);
  if (upper <= 0) return [[upper ? knots.length - 1 : 0, 1]];
  const share = (code - knots[upper - 1]) / (knots[upper] - knots[upper - 1]);
  return [[upper - 1, 1 - share], [upper, share]];
}

function tableSums(tables, codes) {
  const sums = tables.to_raw.map(() => 0);
  const around = tables.axes.map((axis) => neighbours(axis, codes[axis.feature]));
  for (const term of tables.terms) {
    let corners = [[0, 1]];
    for (const axis of term.axes) {
      const size = tables.axes[axis].knots.length + 1;
      corners = corners.flatMap(([cell, weight]) =>
        around[axis].map(([node, share]) => [cell * size + node, weight * share]));
    }
    for (const [cell, weight] of corners) {
      for (const k of sums.keys()) sums[k] += weight * tables.cells[(term.start + cell) * sums.length + k];
    }
  }
  return sums.map((sum) => sum * tables.unit);
}

// Whether the surrogate's tables say anything of this value of a feature.
function knows(j, code) {
  const { reaches, axes } = data.what_if.engine, [low, high] = reaches[j];
  if (code === null || low === undefined) return true;
  if (Math.abs(code) > 1.6e38) return axes.some((axis) => axis.feature === j && axis.knots.includes(code));
  // An end is written with fewer digits than it has.
  const text = valueText(data.features[j], code);
  return (low <= code && code <= high) || reaches[j].some((end) => valueText(data.features[j], end) === text);
}

function rawOutputs(number, codes) {
  const { source, engine, outputs } = data.what_if;
  if (source === "model") return (engine.roots ? treeOutputs : denseOutputs)(engine, codes);
  const before = tableSums(engine, data.rows[number].codes), after = tableSums(engine, codes);
  return outputs[number].map((output, column) => engine.to_raw.reduce(
    (sum, shares, k) => sum + shares[column] * (after[k] - before[k]), output ?? -Infinity));
}

// As `Target.read` and `Outputs.top_class`.
function read(raw, target) {
  const { kind, scale, classes, decides, direction, border } = data.what_if.reading;
  if (!classes) return { score: raw[target] };
  const isLogit = kind === "logit";
  let columns = raw.length > 1 ? raw : [isLogit ? -raw[0] : 1 - raw[0], raw[0]];
  if (!isLogit) columns = columns.map((share) => Math.min(1, Math.max(0, share)));
  else if (scale === "probability") {
    columns = raw.length > 1 ? logSoftmax(raw).map(Math.exp) : columns.map(sigmoid);
  }
  const decided = direction
    ? Number(direction.reduce((sum, weight, k) => sum + weight * raw[k], 0) > border)
    : raw.indexOf(Math.max(...raw));
  return { score: columns[target], decision: decides ? classes[decided] : undefined };
}

// The model's own answer where it is known. An estimate `is_close` if its error could turn it.
function outcome(number, codes) {
  const { source, engine, targets, recourses } = data.what_if;
  const row = data.rows[number], recourse = recourses[number], target = targets[number];
  if (codes.every((code, j) => code === row.codes[j])) return row;
  const raw = rawOutputs(number, codes), shifts = [];
  if (recourse) {
    const changed = [...row.codes];
    for (const [j, code] of recourse.changes) changed[j] = code;
    // What is typed stands for every value that is written so.
    const isSame = (feature, j) => codes[j] === changed[j] || (!feature.levels && codes[j] !== row.codes[j]
      && valueText(feature, codes[j]) === valueText(feature, changed[j]));
    const own = recourse.raw.map((output) => output ?? -Infinity);
    if (data.features.every(isSame)) return { ...read(own, target), ...recourse };
    // The surrogate may miss a like change by as much as it misses the recourse.
    if (recourse.changes.some(([j]) => codes[j] !== row.codes[j])) {
      shifts.push(rawOutputs(number, changed).map((output, k) => own[k] - output || 0));
    }
  }
  const found = read(raw, target);
  if (source === "model") return found;
  const beyond = codes.findIndex((code, j) => code !== row.codes[j] && !(knows(j, code) && knows(j, row.codes[j])));
  if (beyond >= 0) return { beyond };
  engine.to_raw.forEach((shares, k) => {
    for (const sign of [-1, 1]) shifts.push(shares.map((share) => sign * share * engine.errors[k]));
  });
  const is_close = shifts.some((shift) =>
    read(raw.map((output, k) => output + shift[k]), target).decision !== found.decision);
  return { ...found, is_estimate: true, is_close };
}

function control(feature, code, reach, change) {
  const label = element("label", {}, element("span", {}, feature.name));
  const box = element("div", { className: "input" }, label);
  const set = (value) => {
    box.classList.toggle("changed", value !== code);
    change(value);
  };
  const mayBeMissing = feature.may_be_missing || code === null;
  if (feature.levels) {
    const options = Object.entries(feature.levels).map(([level, name]) => new Option(name, level));
    const select = element("select", {}, ...options, ...(mayBeMissing ? [new Option("missing", "")] : []));
    select.value = code ?? "";
    select.oninput = () => set(select.value === "" ? null : Number(select.value));
    label.append(select);
    return box;
  }
  const unit = feature.milliseconds ?? 1;
  const field = element("input", { type: feature.milliseconds ? "date" : "number" });
  if (!feature.milliseconds) field.step = feature.is_whole ? 1 : "any";
  const write = (value) => { field.value = value === null ? "" : valueText(feature, value); };
  write(code);
  const original = field.value, [low, high] = reach?.length ? reach : feature.span ?? [0, 1];
  field.placeholder = mayBeMissing ? "missing" : "";
  const usable = code !== null && Math.abs(code) < 1.6e38 ? code : low;
  const step = feature.is_whole ? 1 : 10 ** Math.floor(Math.log10((high - low || 1) / 200));
  const min = Math.ceil(Math.min(low, usable) / step - 1e-9) * step, max = Math.max(high, usable);
  const slider = element("input", { type: "range", min, max, step, value: usable });
  slider.setAttribute("aria-label", `${feature.name}, as a slider`);
  field.oninput = () => {
    if (field.value === "" && !mayBeMissing) return;
    const typed = field.value === "" ? null : field.valueAsNumber / unit;
    slider.value = typed ?? usable;
    // The field shows a rounded value, which stands for the row's own.
    set(field.value === original ? code : typed);
  };
  slider.oninput = () => {
    write(slider.valueAsNumber);
    field.oninput();
  };
  label.append(field);
  box.append(slider);
  return box;
}

function say(output, text, score, isFlipped) {
  output.textContent = text;
  output.dataset.score = score;
  output.classList.toggle("flipped", isFlipped);
}

function addWhatIf(panel, number) {
  if (!data.what_if || panel.querySelector(".what-if")) return;
  const box = byId("what-if").content.firstElementChild.cloneNode(true);
  const row = data.rows[number], output = box.querySelector("output");
  const isProbability = data.what_if.reading.scale === "probability";
  // As `wording.number`. An estimate gets no more than four digits.
  const text = (score, isEstimate) => (isProbability ? score.toFixed(3) : score.toLocaleString("en",
    Math.abs(score) >= 1000 && !isEstimate ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 }));
  let codes;

  function answer() {
    const found = outcome(number, codes), { score, decision, is_estimate, is_close } = found;
    if ("beyond" in found) {
      const feature = data.features[found.beyond], { reaches } = data.what_if.engine;
      const ends = reaches[found.beyond].map((end) => valueText(feature, end)).join(" to ");
      const own = knows(found.beyond, row.codes[found.beyond]) ? "" : ", and this row's own value is outside that";
      return say(output, `No estimate: the surrogate knows ${feature.name} only from ${ends}${own}`, NaN, false);
    }
    const isFlipped = Boolean(decision) && decision !== row.decision && !is_close;
    const shown = found.shown ?? `${is_estimate ? "about " : ""}${text(score, is_estimate)}`;
    const amount = found === row ? shown : `${row.shown} → ${shown}`;
    let verdict = isFlipped ? `The decision becomes ${decision}` : `Decision: ${decision}`;
    if (is_estimate) verdict = `The decision would likely ${isFlipped ? "become" : "stay"} ${decision}`;
    if (is_close) verdict = "The decision is too close to call";
    const sentences = [`${row.quantity[0].toUpperCase()}${row.quantity.slice(1)}: ${amount}`];
    if (found.changes) sentences.unshift("This is the recourse, so the answer is the model's own");
    say(output, [...sentences, ...(decision ? [verdict] : [])].join(". "), score, isFlipped);
  }

  function reset() {
    codes = [...row.codes];
    const sizes = data.features.map(() => -1);
    data.players.forEach(([, members], place) => {
      for (const j of members) sizes[j] = Math.abs(row.shapley[place]);
    });
    const order = [...sizes.keys()].filter((j) => !data.features[j].is_fixed);
    const controls = order.sort((a, b) => sizes[b] - sizes[a]).map((j) =>
      control(data.features[j], codes[j], data.what_if.engine.reaches?.[j], (value) => { codes[j] = value; answer(); }));
    const [first, rest] = all(".inputs", box);
    first.replaceChildren(...controls.slice(0, FIRST_CONTROLS));
    rest.replaceChildren(...controls.slice(FIRST_CONTROLS));
    rest.parentElement.hidden = controls.length <= FIRST_CONTROLS;
    answer();
  }

  box.querySelector("button").onclick = reset;
  reset();
  const article = panel.querySelector("article");
  article.insertBefore(box, article.querySelector(":scope > details"));
}
