// Preact, and the small parts that every screen uses.
import { h } from "preact";
import htm from "./vendor/htm.js";
import { useLayoutEffect, useRef } from "./vendor/hooks.js";

export { useEffect, useLayoutEffect, useRef, useState } from "./vendor/hooks.js";
export const html = htm.bind(h);

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const short = (number) => compact.format(number);
export const count = new Intl.NumberFormat("en").format;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function share(part, whole) {
  const percent = (100 * part) / (whole || 1);
  if (part && percent < 0.1) return "under 0.1%";
  return part < whole && percent > 99.9 ? "over 99.9%" : `${+percent.toFixed(1)}%`;
}

/** The only way in for markup. It takes what the server's template has made, and so escaped. */
export const Rendered = ({ markup, ...rest }) =>
  html`<div ...${rest} dangerouslySetInnerHTML=${{ __html: markup }} />`;

export const Problem = ({ job }) =>
  job.error &&
  html`<div class="problem" role="alert">
    <span>${job.error}</span>
    <button onClick=${job.retry}>Try again</button>
  </div>`;

export const Empty = ({ title, children }) =>
  html`<div class="empty"><h2>${title}</h2>${children}</div>`;

export const Choice = ({ label, value, options, onChange }) =>
  html`<label class="choice">
    <span>${label}</span>
    <select aria-label=${label} value=${value ?? ""} onChange=${(event) => onChange(event.target.value)}>
      ${options.map(([key, text]) => html`<option value=${key}>${text}</option>`)}
    </select>
  </label>`;

/** `keys` has a function for each `event.key`. They rest while the user types. */
export function useKeys(keys) {
  const latest = useRef();
  latest.current = keys;
  useLayoutEffect(() => {
    function press(event) {
      const isBusy = event.target.closest("input, textarea, select, dialog, audio, video");
      const action = latest.current[event.key];
      if (!action || isBusy || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    }
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  }, []);
}
