// The screen of one training step: a rank's rows, or its packed sequences.
import { go, Link, number } from "./address.js";
import { Cards, Pager, sampleOf } from "./cards.js";
import { useJob } from "./jobs.js";
import { count, Empty, html, plural, Problem, Rendered, useKeys } from "./ui.js";

const MOST_TABS = 16;

export function Step({ view, overview, isCovered }) {
  const ranks = number(view.ranks, 1) || 1;
  const [rank, page] = [number(view.rank, 0), number(view.page, 0)];
  const job = useJob("step", overview.hasState && { step: number(view.step), ranks, rank, page });
  const step = number(view.step, job.step);
  const moveTo = (to) => to >= 0 && to < job.steps && go({ step: to, page: null });
  const [back, forth] = [() => moveTo(step - 1), () => moveTo(step + 1)];
  useKeys(isCovered ? {} : { ArrowLeft: back, k: back, ArrowRight: forth, j: forth });

  if (overview.hasState === false) {
    return html`<${Empty} title="No run is open">
      <p>To see the batch of any step, give the run's manifest and its saved state:</p>
      <pre>catalog view train.manifest --state loader.json</pre>
    <//>`;
  }
  const field = (label, value, least, changes) => html`<label class="choice">
    <span>${label}</span>
    <input type="number" min=${least} value=${value} aria-label=${label}
      onChange=${({ target }) => target.value && target.validity.valid && go({ ...changes(target.value), page: null })} />
  </label>`;
  return html`<main class="step">
    <div class="panel">
      <div class="toolbar">
        ${field("Step", step, 0, (step) => ({ step }))}
        <button onClick=${back} aria-label="Previous step"><kbd>←</kbd></button>
        <button onClick=${forth} aria-label="Next step"><kbd>→</kbd></button>
        <p class="totals ${job.isStale ? "stale" : ""}" role="status">
          ${job.count != null &&
          html`<b>${plural(job.count, job.sequences ? "sequence" : "row")}</b>${ranks > 1 && ` on rank ${rank}`}
            ${" "}<span class="small">epoch ${job.epoch} · ${job.step < job.taken ? "already taken" : "still to come"}</span>`}
        </p>
        ${field("Ranks", ranks, 1, (ranks) => ({ ranks, rank: null }))}
        ${ranks > MOST_TABS && field("Rank", rank, 0, (rank) => ({ rank }))}
      </div>
      ${job.steps > 1 &&
      html`<input type="range" aria-label="Place in the run" max=${job.steps - 1} value=${step}
          onChange=${(event) => moveTo(event.target.valueAsNumber)} />
        <p class="axis small">
          <span>0</span><span>The state has taken ${plural(job.taken, "step")}</span><span>${count(job.steps - 1)}</span>
        </p>`}
    </div>
    ${ranks > 1 && ranks <= MOST_TABS &&
    html`<nav class="tabs" aria-label="Rank">
      ${Array.from({ length: ranks }, (_, each) =>
        html`<${Link} to=${{ rank: each || null, page: null }} aria-current=${each === rank}>Rank ${each}<//>`)}
    </nav>`}
    <${Problem} job=${job} />
    ${job.isPadding && html`<p class="problem">No row was left for this rank. It repeats another's, as padding.</p>`}
    ${job.sequences
      ? html`<div class="sequences ${job.isStale ? "stale" : ""}" aria-busy=${job.isLoading}>
          ${job.sequences.map((each) => html`<${Sequence} ...${each} />`)}
        </div>`
      : html`<${Cards} job=${job} layout=${overview.hasPictures ? "grid" : "list"} />`}
    <${Pager} page=${page} pages=${job.pages} hasMore=${page + 1 < job.pages} />
  </main>`;
}

function Sequence({ number, length, parts }) {
  const documents = parts.filter((part) => part.at != null);
  const padding = length - documents.reduce((sum, part) => sum + part.tokens, 0);
  const colour = (part) => (part.at == null ? "padding" : `colour${documents.indexOf(part) % 5}`);
  const which = ({ start, tokens, length }) =>
    tokens === length ? plural(tokens, "token") : `tokens ${count(start)} to ${count(start + tokens)} of ${count(length)}`;
  return html`<section class="panel sequence" aria-label="Sequence ${number}">
    <div class="toolbar">
      <h2>Sequence ${number}</h2>
      <span class="small">${plural(documents.length, "document")}${padding > 0 && ` · ${plural(padding, "token")} of padding`}</span>
    </div>
    <div class="strip">${parts.map((part) => html`<i class=${colour(part)} style=${{ flexGrow: part.tokens }} />`)}</div>
    ${documents.map(
      (part) => html`<div class="document row ${colour(part)}">
        <p class="small">
          <${Link} class="open" to=${sampleOf(part)} data-at=${part.at}>${part.place}<//>
          ${["", ...part.strata, which(part)].join(" · ")}${part.trained != null && ` · ${count(part.trained)} trained`}
        </p>
        ${part.problem ? html`<p class="problem">${part.problem}</p>` : html`<${Rendered} markup=${part.html} />`}
      </div>`,
    )}
  </section>`;
}
