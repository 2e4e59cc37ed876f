// A chart for each chosen column: the selection in colour, over its corpus in grey.
import { go } from "./address.js";
import { pickOf, picking, toggle } from "./filter.js";
import { count, html, plural, Problem, short, useState } from "./ui.js";

const FEW_BARS = 7;
const TAGS = "";  // Their key among the picks. No column has this name.

export function Charts({ view, columns, corpus, chosen, tags }) {
  const names = (corpus.charts ?? []).map((chart) => chart.name);
  const show = (list, changes) => go({ charts: JSON.stringify(list), ...changes });

  function chart({ name, scale, cut }) {
    const column = columns.find((each) => each.name === name);
    const [all, own] = [corpus.bars?.[name], chosen.bars?.[name]];
    const isReady = column && all && Boolean(scale) === Boolean(all.edges);
    const Kind = scale ? Range : Bars;
    const remove = () => show(names.filter((each) => each !== name), picking(view, name, null));
    return html`<section class="chart" key=${name} aria-label=${name}>
      <header>
        <h3 class="label" title=${name}>${name}</h3>
        ${Object.keys(pickOf(view, name)).length > 0 &&
        html`<button class="quiet" onClick=${() => go(picking(view, name, null))}>Reset</button>`}
        ${cut && html`<button class="quiet" onClick=${() => go({ cut: name, edge: null })}>Cut</button>`}
        <button class="quiet" aria-label="Remove the chart" onClick=${remove}>×</button>
      </header>
      ${isReady
        ? html`<${Kind} ...${{ view, column, scale, all, own }} />`
        : html`<div class="blank skeleton" />`}
    </section>`;
  }
  const others = columns.filter((column) => !names.includes(column.name));
  return html`<div class="charts ${chosen.isStale && chosen.bars ? "stale" : ""}"
    aria-busy=${corpus.isLoading || (chosen.isLoading && (chosen.isStale || !chosen.bars))}>
    <${Problem} job=${corpus} />
    ${tags.counts.length > 0 && html`<${Tags} view=${view} counts=${tags.counts} />`}
    ${corpus.charts?.map(chart) ?? (corpus.isLoading && html`<div class="blank skeleton" />`)}
    <select aria-label="Add a chart" value="" onChange=${(event) => show([...names, event.target.value])}>
      <option value="" disabled>Add a chart…</option>
      ${others.map(({ name }) => html`<option value=${name}>${name}</option>`)}
    </select>
  </div>`;
}

function Tags({ view, counts }) {
  const picked = pickOf(view, TAGS).all ?? [];
  function button(tag, key) {
    const others = picked.filter((each) => each !== tag.only && each !== tag.without);
    const isOn = picked.includes(tag[key]);
    return html`<button class="quiet" aria-pressed=${isOn}
      onClick=${() => go(picking(view, TAGS, { all: isOn ? others : [...others, tag[key]] }))}>${key}</button>`;
  }
  return html`<section class="chart" aria-label="Tags">
    <header><h3>Tags</h3><span class="small">in the whole catalog</span></header>
    ${counts.map((tag) => html`<p class="tagged">
      <span class="label">${tag.label} <span class="amount">${short(tag.rows)}</span></span>
      ${button(tag, "only")}${button(tag, "without")}
    </p>`)}
  </section>`;
}

/** To DuckDB, NaN is above every number. A range with no upper end must say that it is not meant. */
export const withoutNan = (column, bars) => (bars.nans ? [`NOT isnan(${column.sql})`] : []);

/** A small selection would not show beside its corpus, so it then gets a scale of its own. */
function tops(all, own) {
  const [top, ownTop] = [Math.max(1, ...all), Math.max(1, ...own)];
  return ownTop < top / 8 ? [top, ownTop * 2] : Array(2).fill(Math.max(top, ownTop));
}

function Bars({ view, column, all, own }) {
  const [isOpen, setOpen] = useState(false);
  const picked = pickOf(view, column.name).any ?? [];
  const bars = new Map(all.values.map((bar) => [bar.sql, { ...bar, all: bar.rows, own: own ? 0 : null }]));
  for (const bar of own?.values ?? []) bars.set(bar.sql, { all: 0, ...bar, ...bars.get(bar.sql), own: bar.rows });
  const list = [...bars.values()];
  // Among many values, those that the selection has come first. Picking one must not move the others.
  if (list.length > FEW_BARS + 1 && !picked.length) list.sort((a, b) => b.own - a.own);
  if (list.length <= FEW_BARS + 1 && column.kind === "whole") list.sort((a, b) => a.label - b.label);
  if (column.kind === "time") list.sort((a, b) => a.label.localeCompare(b.label));
  const isShown = (bar, at) => isOpen || at < FEW_BARS || list.length === FEW_BARS + 1 || picked.includes(bar.sql);
  const shown = list.filter(isShown);
  const [top, ownTop] = tops(list.map((bar) => bar.all), list.map((bar) => bar.own));
  const width = (rows, most) => ({ width: `${(100 * rows) / most}%` });
  return html`<div class="bars">
      ${shown.map(
        (bar) => html`<button key=${bar.sql} aria-pressed=${picked.includes(bar.sql)}
          title="${bar.label}: ${count(bar.own ?? bar.all)} of ${plural(bar.all, "row")}"
          onClick=${() => toggle(view, column.name, bar.sql)}>
          <span class="label">${bar.label}</span>
          <span class="amount">${short(bar.own ?? bar.all)}</span>
          <span class="track"><i style=${width(bar.all, top)} /><b style=${width(bar.own, ownTop)} /></span>
        </button>`,
      )}
    </div>
    ${!list.length && html`<p class="small">No values.</p>`}
    ${(isOpen || shown.length < list.length) &&
    html`<button class="quiet" onClick=${() => setOpen(!isOpen)}>
      ${isOpen ? "Fewer" : `${count(list.length - shown.length)} more`}
    </button>`}`;
}

/** The bars of numbers. Those of `own` for which `isKept` is false are faint. */
export function Histogram({ all, own, isKept = () => true, children, ...rest }) {
  const [top, ownTop] = tops(all, own);
  const bar = (most, kind) => (rows, at) => {
    const height = rows && Math.max((100 * rows) / most, 1.5);
    return html`<rect class=${kind(at)} x=${at + 0.06} width="0.88" y=${100 - height} height=${height} />`;
  };
  return html`<svg class="histogram" viewBox="0 0 ${own.length || all.length} 100" preserveAspectRatio="none" ...${rest}>
    ${all.map(bar(top, () => "all"))} ${own.map(bar(ownTop, (at) => (isKept(at) ? "own" : "all")))}
    ${children}
  </svg>`;
}

export const Axis = ({ edges, scale }) => {
  const tick = (text) => (Math.abs(text) >= 10000 ? short(+text) : text);
  const last = edges.length - 1;
  return html`<p class="axis small">
    <span>${tick(edges[0])}</span>
    <span>${last % 2 === 0 && tick(edges[last / 2])}${scale.log && " (log)"}</span>
    <span>${tick(edges[last])}</span>
  </p>`;
};

function Range({ view, column, scale, all, own }) {
  const [drag, setDrag] = useState(null);
  const [hover, setHover] = useState(null);
  const { edges } = all;
  const bins = all.rows.length;

  function binAt({ currentTarget, clientX }) {
    const { left, width } = currentTarget.getBoundingClientRect();
    return Math.min(Math.max(Math.floor(((clientX - left) / width) * bins), 0), bins - 1);
  }
  // The outer bins hold all that lies beyond them.
  function conditions(first, last) {
    const ends = [first > 0 && `>= ${edges[first]}`, last < bins - 1 && `< ${edges[last + 1]}`].filter(Boolean);
    const isOne = column.kind === "whole" && ends.length === 2 && edges[last + 1] - edges[first] === 1;
    return isOne ? [`= ${edges[first]}`] : ends;
  }
  const handlers = {
    onPointerDown(event) {
      event.currentTarget.setPointerCapture(event.pointerId);
      setDrag(binAt(event));
      setHover(binAt(event));
    },
    onPointerMove: (event) => setHover(binAt(event)),
    onPointerLeave: () => setHover(null),
    onPointerCancel: () => setDrag(null),
    onPointerUp(event) {
      if (drag === null) return;
      const ends = conditions(Math.min(drag, binAt(event)), Math.max(drag, binAt(event)));
      const more = Math.max(drag, binAt(event)) === bins - 1 ? withoutNan(column, all) : [];
      go(picking(view, column.name, { all: [...ends.map((end) => `${column.sql} ${end}`), ...more] }));
      setDrag(null);
    },
  };
  function missing(name, key, condition) {
    const isOn = Boolean(pickOf(view, column.name).any?.includes(condition));
    const rows = (own ?? all)[key];
    return (rows > 0 || isOn) &&
      html`<button class="quiet" aria-pressed=${isOn} onClick=${() => toggle(view, column.name, condition)}>
        ${name} in ${plural(rows, "row")}
      </button>`;
  }
  const [first, last] = [Math.min(drag ?? hover, hover), Math.max(drag ?? hover, hover)];
  const within = (own ?? all).rows.slice(first, last + 1).reduce((a, b) => a + b, 0);
  return html`<${Histogram} all=${all.rows} own=${own?.rows ?? []} role="img"
      aria-label="Histogram of ${column.name}" ...${handlers}>
      ${hover !== null && html`<rect class="brush" x=${first} width=${last - first + 1} height="100" />`}
    <//>
    ${hover === null
      ? html`<${Axis} edges=${edges} scale=${scale} />`
      : html`<p class="axis small">
          <span>${conditions(first, last).join(" and ") || "all"}</span><span>${plural(within, "row")}</span>
        </p>`}
    ${missing("NULL", "nulls", `${column.sql} IS NULL`)} ${missing("NaN", "nans", `isnan(${column.sql})`)}`;
}
