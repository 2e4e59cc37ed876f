// Words to find in the filtered rows. Hits stream in, and then narrow the page as a filter does.
import { go } from "./address.js";
import { useJob } from "./jobs.js";
import { html, plural, Problem, share, useEffect, useRef, useState } from "./ui.js";

const REFRESH_MS = 1500;

export function useSearch(selection, view) {
  const request = view.find && { ...selection, find: view.find, within: view.within ?? "" };
  const job = useJob("search", request, { followsCatalog: false });
  return job.isStale ? { isLoading: job.isLoading, stop: job.stop, hits: [] } : { hits: [], ...job };
}

/** The hits, renewed only now and then while more come, and never before the last were shown. */
export function useSettledHits(search, isShowing) {
  const settled = useRef({ hits: [], time: 0 });
  const { hits, time } = settled.current;
  const isDue = !isShowing && (!hits.length || Date.now() > time + REFRESH_MS);
  const isAnother = search.hits.length < hits.length;
  if (isDue || isAnother || !search.isLoading) settled.current = { hits: search.hits, time: Date.now() };
  return settled.current.hits;
}

export function SearchBox({ view, columns }) {
  const [text, setText] = useState(view.find ?? "");
  useEffect(() => setText(view.find ?? ""), [view.find]);
  function submit(event) {
    event.preventDefault();
    go({ find: text, page: null });
  }
  function edit({ target: { value } }) {
    setText(value);
    if (!value) go({ find: null, page: null });
  }
  return html`<form class="field search" role="search" onSubmit=${submit}>
    <input id="find" type="search" aria-label="Search" value=${text} onInput=${edit}
      disabled=${!columns.length} placeholder=${columns.length ? "Search" : "No text to search"} />
    ${columns.length > 1 &&
    html`<select aria-label="Column to search" value=${view.within ?? ""}
      onChange=${(event) => go({ within: event.target.value, page: null })}>
      <option value="">all columns</option>
      ${columns.map((name) => html`<option value=${name}>${name}</option>`)}
    </select>`}
  </form>`;
}

export function SearchProgress({ search }) {
  const { hits, searched = 0, total = 0, skipped = [] } = search;
  const part = `${share(searched, total)} of the rows`;
  let words = `The search is complete, with ${plural(hits.length, "hit")}`;
  if (search.isLoading) words = `${plural(hits.length, "hit")} so far${total ? `, in ${part}` : ""}`;
  if (search.isStopped) words = `Stopped, with ${plural(hits.length, "hit")} in ${part}`;
  if (search.isCut) words = `Stopped at ${plural(hits.length, "hit")}, in ${part}. A saved manifest has all.`;
  return html`<${Problem} job=${search} />
    <div class="progress" role="status">
      <span>${words}</span>
      ${search.isLoading &&
      html`<progress max=${total || 1} value=${searched} /><button onClick=${search.stop}>Stop</button>`}
      ${search.isStopped && html`<button onClick=${search.retry}>Search again</button>`}
    </div>
    ${skipped.length > 0 &&
    html`<p class="problem">${plural(skipped.length, "shard")} could not be searched. ${skipped[0]}</p>`}`;
}
