// Choose where to cut a score, by what remains and by the rows on either side.
import { go } from "./address.js";
import { Cards } from "./cards.js";
import { Axis, Histogram, withoutNan } from "./charts.js";
import { picking, whereOf } from "./filter.js";
import { useJob } from "./jobs.js";
import { Choice, count, html, plural, Problem, share, short, useEffect, useState } from "./ui.js";

const FINER = 5, ROWS_A_SIDE = 6, REST_MS = 200;
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function finer({ low, width, bins, log }, column) {
  const step = column.kind === "whole" && !log ? Math.ceil(width / FINER) : width / FINER;
  return { low, width: step, bins: Math.round((bins * width) / step), log };
}

export function Cut({ view, column, scale, hits, layout, tags }) {
  const { name, sql } = column;
  const selection = (...more) => ({ source: view.from ?? "", where: whereOf(view, { without: name, more }), hits });
  const totals = useJob("counts", { ...selection(), charts: { [name]: finer(scale, column) } });
  const bars = totals.bars?.[name];

  // The numbers follow the handle. The address and the rows follow once it rests.
  const [dragged, setDragged] = useState(null);
  const edgeAt = (at) => bars.edges[at];
  const settled = bars && startOf(bars, view.edge);
  const at = dragged ?? settled;
  useEffect(() => {
    if (dragged === null) return;
    const timer = setTimeout(() => {
      go({ edge: edgeAt(dragged) }, { replace: true });
      setDragged(null);
    }, REST_MS);
    return () => clearTimeout(timer);
  }, [dragged]);

  const side = (test, descending) =>
    bars && { ...selection(`${sql} ${test} ${edgeAt(settled)}`, ...withoutNan(column, bars)), sort: name, descending, size: ROWS_A_SIDE };
  const below = useJob("rows", side("<", true));
  const above = useJob("rows", side(">=", false));
  const keepsLow = view.keep === "low";
  const close = { cut: null, edge: null, keep: null };

  function body() {
    const isKept = (bin) => bin < at === keepsLow;
    const kept = (amounts) => sum(amounts.filter((_, bin) => isKept(bin)));
    const condition = `${sql} ${keepsLow ? "<" : ">="} ${edgeAt(at)}`;
    const more = keepsLow ? [] : withoutNan(column, bars);
    const missing = bars.nulls + bars.nans;
    const list = (job, title, remains) => html`<section aria-label=${title}>
      <h3>${title} ${edgeAt(settled)} <span class="badge ${remains ? "good" : "bad"}">${remains ? "kept" : "dropped"}</span></h3>
      <${Problem} job=${job} />
      ${job.entries?.length === 0 && html`<p class="small">No rows.</p>`}
      <${Cards} job=${job} layout=${layout} valueName=${name} tags=${tags} />
    </section>`;
    return html`<div class="panel">
        <div class="toolbar">
          <p class="remaining" role="status">
            <b>${plural(kept(bars.rows), "row")}</b> (${share(kept(bars.rows), totals.rows)})
            ${totals.tokens > 0 &&
            html` and <b title=${count(kept(bars.tokens))}>${short(kept(bars.tokens))} tokens</b>
              ${` (${share(kept(bars.tokens), totals.tokens)})`}`}
            ${" remain"}${missing > 0 && `. Dropped as NULL or NaN: ${plural(missing, "row")}`}
          </p>
          <${Choice} label="Keep" value=${view.keep} options=${[["", "high values"], ["low", "low values"]]}
            onChange=${(keep) => go({ keep })} />
          <button class="primary" onClick=${() => go({ ...picking(view, name, { all: [condition, ...more] }), ...close })}>
            Filter by <code>${condition}</code>
          </button>
        </div>
        <div class="slider">
          <${Histogram} all=${[]} own=${bars.rows} isKept=${isKept} />
          <input type="range" aria-label="Cut" aria-valuetext=${edgeAt(at)} min="0" max=${bars.rows.length} value=${at}
            onInput=${(event) => setDragged(inside(bars, event.target.valueAsNumber))} />
        </div>
        <${Axis} edges=${bars.edges} scale=${scale} />
      </div>
      <div class="sides">${list(below, "Just below", keepsLow)} ${list(above, "From", !keepsLow)}</div>`;
  }
  return html`<section class="cut" aria-label="Cut">
    <div class="toolbar"><h2>Cut by ${name}</h2><button onClick=${() => go(close)}>Close</button></div>
    <${Problem} job=${totals} />
    ${bars ? body() : totals.isLoading && html`<div class="blank skeleton" />`}
  </section>`;
}

/** The outer edges are no cuts, since the outer bins hold all that lies beyond them. */
const inside = (bars, at) => Math.min(Math.max(at, 1), bars.rows.length - 1);

/** The edge that the address names, or else the median. */
function startOf(bars, edge) {
  if (bars.edges.includes(edge)) return inside(bars, bars.edges.lastIndexOf(edge));
  let left = sum(bars.rows) / 2;
  return inside(bars, bars.rows.findIndex((rows) => (left -= rows) <= 0) + 1);
}
