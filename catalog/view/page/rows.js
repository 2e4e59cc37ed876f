// The screen of rows: charts, the filter, the search, and a page of cards.
import { go, number, parsed } from "./address.js";
import { Cards, Pager } from "./cards.js";
import { Charts } from "./charts.js";
import { Cut } from "./cut.js";
import { clearFilter, FilterBox, picking, whereOf } from "./filter.js";
import { useJob } from "./jobs.js";
import { Save } from "./save.js";
import { SearchBox, SearchProgress, useSearch, useSettledHits } from "./search.js";
import { Choice, count, Empty, html, plural, Problem, share, short, useEffect, useKeys, useRef, useState } from "./ui.js";

const PAGE_ROWS = 60;

export function Rows({ view, overview, tags, isCovered }) {
  const columns = overview.columns ?? [];
  const source = view.from ?? "";
  const page = number(view.page, 0);
  const filtered = { source, where: whereOf(view) };

  const search = useSearch(filtered, view);
  const isShowing = useRef(false);
  const found = useSettledHits(search, isShowing.current);
  const hits = view.find ? found : null;
  const awaitsHits = hits?.length === 0 && search.isLoading;
  const order = { sort: view.sort ?? "", descending: Boolean(view.desc), group: view.group ?? "" };
  const wanted = !view.cut && !awaitsHits && { ...filtered, hits, ...order, page, find: view.find ?? "" };
  const rows = useJob("rows", wanted);

  // The charts wait for the first rows, which would otherwise share the cores with them.
  const mayChart = useRef(false);
  mayChart.current ||= !wanted || Boolean(rows.entries || rows.error);
  const corpus = useJob("charts", mayChart.current && { source, columns: parsed(view.charts, null) });
  const isCorpus = !filtered.where && !hits && Boolean(source || !overview.manifest);
  const scales = corpus.charts && Object.fromEntries(corpus.charts.map(({ name, scale }) => [name, scale]));
  const counted = useJob("counts", !isCorpus && !awaitsHits && scales && { ...filtered, hits, charts: scales });
  const chosen = isCorpus ? corpus : counted;
  isShowing.current = rows.isLoading || counted.isLoading;

  const [isSaving, setSaving] = useState(false);
  const [showsCharts, setShowsCharts] = useState(false);
  useKeys(isCovered ? {} : { "/": () => document.getElementById("find").focus() });
  useEffect(() => void scrollTo(0, 0), [page]);

  const layout = view.layout ?? (overview.hasPictures ? "grid" : "list");
  const cut = columns.find(({ name }) => name === view.cut);
  const cutScale = corpus.charts?.find(({ name }) => name === view.cut)?.cut;
  const numeric = columns.find(({ kind }) => kind === "real") ?? columns.find(({ kind }) => kind === "whole");
  const names = columns.map(({ name }) => [name, name]);
  const change = (key) => (value) => go({ [key]: value, page: null });
  const cards = (start, end) =>
    html`<${Cards} job=${rows} ...${{ start, end, layout, tags }} valueName=${view.sort} />`;

  function results() {
    if (rows.error && !rows.entries) return null;
    if (awaitsHits) return html`<${Empty} title="Searching…"><p>Rows show here as they are found.</p><//>`;
    if (rows.entries?.length === 0 && !rows.isStale) return html`<${Nothing} view=${view} where=${filtered.where} />`;
    const pages = !view.group && !chosen.isStale && Math.ceil(chosen.rows / PAGE_ROWS);
    return html`${rows.groups ? html`<${Groups} view=${view} groups=${rows.groups} cards=${cards} />` : cards()}
      <${Pager} page=${page} pages=${pages} hasMore=${rows.hasMore} />`;
  }

  return html`<div class="rows">
    <div class="query">
      <${FilterBox} view=${view} example="${numeric?.sql ?? "row_idx"} > 0" />
      <${SearchBox} view=${view} columns=${overview.searched ?? []} />
      <button class="primary" onClick=${() => setSaving(true)}>Save manifest</button>
    </div>
    <aside class=${showsCharts ? "shown" : ""}>
      <button class="unfold" aria-expanded=${showsCharts} onClick=${() => setShowsCharts(!showsCharts)}>
        ${showsCharts ? "Hide charts" : "Show charts"}
      </button>
      <${Charts} ...${{ view, columns, corpus, chosen, tags }} />
    </aside>
    <main>
      ${view.find && html`<${SearchProgress} search=${search} />`}
      ${cut && cutScale
        ? html`<${Cut} key=${cut.name} column=${cut} scale=${cutScale} ...${{ view, hits, layout, tags }} />`
        : html`<div class="toolbar">
              <${Totals} chosen=${chosen} corpus=${corpus} />
              <${Choice} label="Sort" value=${view.sort} onChange=${change("sort")}
                options=${[["", "stored order"], ["*", "random"], ...names]} />
              <button aria-label="Descending" aria-pressed=${order.descending}
                onClick=${() => change("desc")(view.desc ? null : 1)}>${view.desc ? "↓" : "↑"}</button>
              <${Choice} label="Group" value=${view.group} onChange=${change("group")} options=${[["", "none"], ...names]} />
              <${Choice} label="View" value=${layout} onChange=${(layout) => go({ layout })}
                options=${[["grid", "grid"], ["list", "cards"]]} />
            </div>
            <${Problem} job=${rows.error ? rows : counted} />
            ${results()}`}
    </main>
    ${isSaving &&
    html`<${Save} request=${{ ...filtered, find: view.find ?? "", within: view.within ?? "" }}
      onClose=${() => setSaving(false)} />`}
  </div>`;
}

function Totals({ chosen, corpus }) {
  if (chosen.rows == null) return html`<p class="totals small">${chosen.isLoading && "Counting…"}</p>`;
  const isPart = corpus.rows != null && chosen.rows !== corpus.rows;
  return html`<p class="totals ${chosen.isStale ? "stale" : ""}" role="status">
    <b>${plural(chosen.rows, "row")}</b>
    ${chosen.tokens > 0 && html` · <b title=${count(chosen.tokens)}>${short(chosen.tokens)} tokens</b>`}
    ${isPart && html` <span class="small">${share(chosen.rows, corpus.rows)} of ${count(corpus.rows)}</span>`}
  </p>`;
}

function Groups({ view, groups, cards }) {
  let end = 0;
  return groups.map((group) => {
    const open = () => go({ ...picking(view, view.group, { any: [group.sql] }), group: null });
    return html`<section class="group" key=${group.sql} aria-label=${group.label}>
      <div class="toolbar">
        <h2 class="label">${group.label}</h2>
        <span class="small">${plural(group.rows, "row")}${group.tokens > 0 && ` · ${short(group.tokens)} tokens`}</span>
        ${group.rows > group.shown && html`<button class="quiet" onClick=${open}>Show all</button>`}
      </div>
      ${cards(end, (end += group.shown))}
    </section>`;
  });
}

function Nothing({ view, where }) {
  if (view.page) {
    return html`<${Empty} title="This page is past the last row">
      <button onClick=${() => go({ page: null })}>Go to the first page</button>
    <//>`;
  }
  if (!where && !view.find) {
    return html`<${Empty} title="This dataset has no rows"><p>Check its files, and run <code>catalog build</code>.</p><//>`;
  }
  return html`<${Empty} title="No rows match">
    ${where && html`<button onClick=${clearFilter}>Clear the filter</button>`}
    ${view.find && html`<button onClick=${() => go({ find: null })}>Clear the search</button>`}
  <//>`;
}
