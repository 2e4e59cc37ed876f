// The screen of one row. It lies over the list that it was opened from, and moves along that.
import { go, Link, number, readView } from "./address.js";
import { Cards } from "./cards.js";
import { useJob } from "./jobs.js";
import { count, html, plural, Problem, Rendered, useKeys, useLayoutEffect, useRef, useState } from "./ui.js";

const CLOSED = { sample: null, at: null };

/** The rows that the screen beneath lists, which are all that it takes to move on any screen. */
const listed = () => [...document.querySelectorAll("#screen a.open")].map((link) => link.dataset);

/** The row in the address, which is ahead of the one that shows. */
function current() {
  const { sample, at } = readView();
  return { id: sample, at: number(at) };
}

/** Moves wait for one another and tags for moves, since a move may have to turn the page. */
let moved = Promise.resolve();
const move = (by) => (moved = moved.then(() => step(by)));

/** Once the screen beneath has its rows. */
function listLoaded() {
  const screen = document.getElementById("screen");
  return new Promise((resolve) => {
    const check = () => screen.querySelector("main [aria-busy=true]") || (watcher.disconnect(), resolve());
    const watcher = new MutationObserver(check);
    watcher.observe(screen, { subtree: true, childList: true, attributeFilter: ["aria-busy"] });
    setTimeout(check);
  });
}

async function step(by) {
  if (!listed().length) await listLoaded();
  const [rows, { sample, at }] = [listed(), readView()];
  const isThis = (row) => (at ? row.at === at : row.sample === sample);
  const here = by > 0 ? rows.findLastIndex(isThis) : rows.findIndex(isThis);
  const turn = document.querySelector(`#screen .pager [rel=${by > 0 ? "next" : "prev"}]`);
  let next = rows[here + by];
  if (!next && here >= 0 && turn) {
    go({ page: turn.dataset.page }, { replace: true });
    await listLoaded();
    next = listed().at(by > 0 ? 0 : -1);
  }
  if (next && document.querySelector(".sample")) go({ sample: next.sample, at: next.at }, { replace: true });
}

export function Sample({ view, overview, tags }) {
  const job = useJob("sample", { id: view.sample, at: number(view.at), find: view.find ?? "" });
  const [hidesMarks, setHidesMarks] = useState(false);
  const [frame, tagBox] = [useRef(), useRef()];
  const isKnown = job.id != null && !job.isStale;
  const own = isKnown ? tags.of(job) : [];
  const toggle = (tag, isOn) => tags.set(moved.then(current), tag, isOn);
  const [back, forth] = [() => move(-1), () => move(1)];
  useKeys({
    ...{ ArrowLeft: back, k: back, ArrowRight: forth, j: forth, Escape: () => go(CLOSED) },
    ...Object.fromEntries(tags.names.slice(0, 9).map((tag, at) => [at + 1, () => toggle(tag)])),
    t: () => tagBox.current.focus(),
    m: () => setHidesMarks(!hidesMarks),
  });
  useLayoutEffect(() => {
    if (document.activeElement !== tagBox.current) frame.current.focus();
    frame.current.scrollTo(0, 0);
  }, [view.sample, view.at]);

  function addTag(event) {
    event.preventDefault();
    if (tagBox.current.value.trim()) toggle(tagBox.current.value.trim(), true);
    tagBox.current.value = "";
    frame.current.focus();
  }
  let end = 0;
  return html`<div class="sample" ref=${frame} tabindex="-1" role="region" aria-label="Sample" aria-busy=${job.isLoading}>
    <div class="toolbar">
      <${Link} class="button" to=${CLOSED}>Back <kbd>Esc</kbd><//>
      <h2 class="label">${job.place ?? "Sample"} <span class="small">${job.shard}</span></h2>
      ${job.html?.includes('<svg class="marks"') &&
      html`<button aria-pressed=${!hidesMarks} onClick=${() => setHidesMarks(!hidesMarks)}>Boxes and masks <kbd>m</kbd></button>`}
      <button onClick=${back} aria-label="Previous row"><kbd>←</kbd></button>
      <button onClick=${forth} aria-label="Next row"><kbd>→</kbd></button>
    </div>
    <div class="columns ${job.isStale && job.html ? "stale" : ""}">
      <main>
        <${Problem} job=${job} />
        ${job.html == null
          ? job.isLoading && html`<div class="panel"><div class="blank skeleton" /></div>`
          : html`<${Rendered} class="panel row whole ${hidesMarks ? "unmarked" : ""}" markup=${job.html} />`}
        ${job.related?.map(
          ({ kind, name, total, shown }) => html`<section class="group" aria-label=${kind}>
            <div class="toolbar">
              <h2>${kind}</h2>
              <span class="small">${name} · ${shown < total && `${shown} of `}${plural(total, "row")}</span>
            </div>
            <${Cards} job=${job} start=${end} end=${(end += shown)} valueName="cosine"
              layout=${overview.hasPictures ? "grid" : "list"} />
          </section>`,
        )}
      </main>
      <aside>
        <section class="panel" aria-label="Tags" aria-busy=${tags.pending > 0}>
          <h3>Tags ${tags.pending > 0 && html`<span class="small">saving…</span>`}</h3>
          <div class="badges">
            ${tags.names.map(
              (tag, at) => html`<button key=${tag} aria-pressed=${own.includes(tag)} onClick=${() => toggle(tag)}>
                ${at < 9 && html`<kbd>${at + 1}</kbd>`} ${tag}
              </button>`,
            )}
          </div>
          <form class="field" onSubmit=${addTag}>
            <input ref=${tagBox} aria-label="New tag" placeholder="New tag" maxlength="100"
              onKeyDown=${(event) => event.key === "Escape" && frame.current.focus()} />
            <kbd>t</kbd>
          </form>
        </section>
        ${job.rules?.length > 0 && html`<${Rules} rules=${job.rules} />`}
        ${overview.hasState && isKnown && html`<${Steps} view=${view} id=${job.id} />`}
        ${job.id != null &&
        html`<section class="panel row">
          <dl>
            <dt>sample_id</dt><dd>${job.id}</dd>
            ${job.key && html`<dt>sample_key</dt><dd>${job.key}</dd>`}
            ${job.at != null && html`<dt>in the manifest</dt><dd>row ${count(job.at)}</dd>`}
          </dl>
        </section>`}
      </aside>
    </div>
  </div>`;
}

const Rules = ({ rules }) =>
  html`<section class="panel" aria-label="Quality rules">
    <h3>Quality rules</h3>
    ${rules.map(
      ({ name, failed }) => html`<div class="rule">
        <p><code>${name}</code> <span class="badge ${failed.length ? "bad" : "good"}">${failed.length ? "fails" : "passes"}</span></p>
        ${failed.map(({ rule, value }) => html`<p class="small">Needs <code>${rule}</code>, and has <b>${value}</b></p>`)}
      </div>`,
    )}
  </section>`;

function Steps({ view, id }) {
  const job = useJob("steps", { id, ranks: number(view.ranks, 1) || 1 });
  const step = (each) => html`<li>
    <${Link} to=${{ ...CLOSED, screen: "step", step: each.step, rank: each.rank || null, page: null }}>
      Step ${count(each.step)}
    <//>
    <span class="small">
      epoch ${each.epoch}${view.ranks > 1 && ` · rank ${each.rank}`}
      ${each.token_end != null && ` · tokens ${count(each.token_start)} to ${count(each.token_end)}`}
      ${each.step >= job.taken && " · to come"}
    </span>
  </li>`;
  return html`<section class="panel" aria-label="Steps" aria-busy=${job.isLoading}>
    <h3>Steps that hold it</h3>
    <${Problem} job=${job} />
    ${!job.isLoading && job.isAbsent && html`<p class="small">None: it is not in the manifest.</p>`}
    ${job.isLoading ? html`<p class="small">Going through the run…</p>` : html`<ul>${job.held?.map(step)}</ul>`}
    ${job.total === 0 && html`<p class="small">None, up to the end of the saved epoch.</p>`}
    ${job.total > job.held?.length && html`<p class="small">And ${count(job.total - job.held.length)} more.</p>`}
  </section>`;
}
