// The filter is SQL that was typed (`sql`), and for each chart the conditions that were picked in it
// (`picks`). Both show as one condition, and an edit of that takes the place of both.
import { go, parsed } from "./address.js";
import { html, useLayoutEffect, useRef, useState } from "./ui.js";

/** By column: `{any: [...]}` for bars, or `{all: [...]}` for the ends of a range. */
export const picksOf = (view) => parsed(view.picks, {});
export const pickOf = (view, name) => {
  const picks = picksOf(view);
  return Object.hasOwn(picks, name) ? picks[name] : {};
};

/** `without` leaves one column's pick out, and `more` are further conditions. */
export function whereOf(view, { without, more = [] } = {}) {
  const picked = Object.entries(picksOf(view)).flatMap(([name, { any, all }]) => {
    if (name === without) return [];
    return any?.length > 1 ? [`(${any.join(" OR ")})`] : (any ?? all ?? []);
  });
  const others = [...picked, ...more];
  const typed = view.sql ?? "";
  if (!typed || !others.length) return typed || others.join(" AND ");
  const isLoose = /\bor\b|--/i.test(typed);
  return [isLoose ? `(${typed}${typed.includes("--") ? "\n" : ""})` : typed, ...others].join(" AND ");
}

/** The changes to the view that give a column this pick, or with null none. */
export function picking(view, name, pick) {
  const isKept = ([, each]) => (each?.any ?? each?.all)?.length;
  const kept = Object.entries({ ...picksOf(view), [name]: pick }).filter(isKept);
  return { picks: kept.length ? JSON.stringify(Object.fromEntries(kept)) : null, page: null };
}

export function toggle(view, name, condition) {
  const any = pickOf(view, name).any ?? [];
  const next = any.includes(condition) ? any.filter((each) => each !== condition) : [...any, condition];
  go(picking(view, name, { any: next }));
}

export const clearFilter = () => go({ sql: null, picks: null, page: null });

export function FilterBox({ view, example }) {
  const where = whereOf(view);
  const [edit, setEdit] = useState({});
  const text = edit.of === where ? edit.text : where;
  const box = useRef();
  useLayoutEffect(() => {
    box.current.style.height = "0";
    box.current.style.height = `${box.current.scrollHeight}px`;
  }, [text]);

  function apply(event) {
    event.preventDefault();
    const sql = text.trim().replace(/^where\s+/i, "").replace(/[;\s]+$/, "");
    setEdit({});
    if (sql !== where) go({ sql, picks: null, page: null });
  }
  return html`<form class="field filter" onSubmit=${apply}>
    <label for="where">WHERE</label>
    <textarea id="where" ref=${box} rows="1" spellcheck=${false} aria-label="Filter, as SQL"
      placeholder="Click a chart, or type SQL such as ${example}" value=${text}
      onInput=${(event) => setEdit({ of: where, text: event.target.value })}
      onKeyDown=${(event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && apply(event)} />
    ${text !== where
      ? html`<button class="primary">Apply</button>`
      : where && html`<button type="button" class="quiet" onClick=${clearFilter}>Clear</button>`}
  </form>`;
}
