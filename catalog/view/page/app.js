// The frame around the three screens.
import { render } from "preact";
import { go, Link, onlyWith, useView } from "./address.js";
import { useCatalog, useJob } from "./jobs.js";
import { Rows } from "./rows.js";
import { Sample } from "./sample.js";
import { Step } from "./step.js";
import { useTags } from "./tags.js";
import { html, short, useEffect } from "./ui.js";

function App() {
  const view = useView();
  const overview = useJob("overview", { source: view.screen ? "" : (view.from ?? "") });
  const tags = useTags(overview.tags);
  const { lock } = useCatalog();
  const isCovered = Boolean(view.sample || view.at);
  const Screen = view.screen === "step" ? Step : Rows;
  const { datasets = [], manifest, catalog } = overview;
  const source = view.from ?? (manifest ? "" : datasets[0]?.name);
  useEffect(() => {
    document.body.classList.toggle("covered", isCovered);
    document.title = [source === "*" ? catalog : source || manifest, "Shardcat"].filter(Boolean).join(" · ");
  });

  const tab = (screen, label) => html`<${Link} aria-current=${(view.screen ?? null) === screen}
    to=${{ screen, page: null, sample: null, at: null }}>${label}<//>`;
  return html`<header class="top">
      <h1><img src=${document.querySelector("link[rel=icon]").href} alt="" /> Shardcat</h1>
      <nav class="tabs" aria-label="Screens">${tab(null, "Rows")} ${tab("step", "Step")}</nav>
      ${view.screen
        ? html`<span class="label">${manifest}</span>`
        : html`<select aria-label="Source" value=${source} onChange=${(event) => go(onlyWith({ from: event.target.value }))}>
            ${manifest && html`<option value="">${manifest}</option>`}
            ${datasets.map(({ name, rows }) => html`<option value=${name}>${name} (${short(rows)} rows)</option>`)}
            ${datasets.length > 1 && html`<option value="*">All datasets</option>`}
          </select>`}
      <span class="small label catalog">${catalog}</span>
    </header>
    ${lock && html`<p class="notice" role="status" title=${lock}>
      Another process is writing to the catalog. This page goes on as soon as it has finished.
    </p>`}
    ${tags.error && html`<p class="notice problem" role="alert">The tag was not saved. ${tags.error}</p>`}
    <div id="screen" inert=${isCovered}>
      <${Screen} key=${view.from} ...${{ view, overview, tags, isCovered }} />
    </div>
    ${isCovered && html`<${Sample} ...${{ view, overview, tags }} />`}`;
}

render(html`<${App} />`, document.getElementById("app"));
