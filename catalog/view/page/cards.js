// A list of rows as cards, each of which opens its sample.
import { Link } from "./address.js";
import { count, html, Rendered } from "./ui.js";

/** The changes to the view that open a row. */
export const sampleOf = (entry) => ({ sample: entry.id, at: entry.at });

/** The entries of `job` from `start` up to `end`. `valueName` says what their `value` is. */
export function Cards({ job, start = 0, end, layout = "list", valueName, tags }) {
  const entries = job.entries?.slice(start, end);
  const card = (entry, place) => {
    const markup = job.cards?.[start + place];
    const badges = [
      entry.value != null && html`<span class="badge">${valueName} ${brief(entry.value)}</span>`,
      ...(tags?.of(entry) ?? []).map((tag) => html`<span class="badge tag">${tag}</span>`),
    ].filter(Boolean);
    return html`<article class="card" key=${`${entry.id} ${entry.at} ${place}`}>
      <${Link} class="open" to=${sampleOf(entry)} aria-label="Open this row"
        data-sample=${entry.id} data-at=${entry.at} />
      ${badges.length > 0 && html`<div class="badges">${badges}</div>`}
      ${markup == null
        ? html`<div class=${job.error ? "blank" : "blank skeleton"} />`
        : html`<${Rendered} class="row" markup=${markup} />`}
    </article>`;
  };
  const skeleton = html`<article class="card"><div class="blank skeleton" /></article>`;
  return html`<div class="cards ${layout} ${job.isStale && entries ? "stale" : ""}" aria-busy=${job.isLoading}>
    ${entries ? entries.map(card) : job.isLoading && Array(6).fill(skeleton)}
  </div>`;
}

const brief = (text) => (/^-?\d+\.\d{6,}(e.*)?$/.test(text) ? +Number(text).toPrecision(6) : text);

export function Pager({ page, pages, hasMore }) {
  if (!page && !hasMore) return null;
  const turn = (to, label, rel, isOpen) =>
    isOpen
      ? html`<${Link} class="button" rel=${rel} data-page=${to} to=${{ page: to || null }}>${label}<//>`
      : html`<button disabled>${label}</button>`;
  return html`<nav class="pager" aria-label="Pages">
    ${turn(page - 1, "Previous", "prev", page > 0)}
    <span>Page ${count(page + 1)}${pages > 0 && ` of ${count(pages)}`}</span>
    ${turn(page + 1, "Next", "next", hasMore)}
  </nav>`;
}
