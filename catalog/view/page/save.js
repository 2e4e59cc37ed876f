// The dialog that writes the selection as a manifest.
import { call } from "./jobs.js";
import { html, plural, useEffect, useRef, useState } from "./ui.js";

export function Save({ request, onClose }) {
  const [name, setName] = useState("selection.manifest");
  const [answer, setAnswer] = useState(null);
  const [isCopied, setCopied] = useState(false);
  const dialog = useRef();
  const [stopper] = useState(() => new AbortController());
  useEffect(() => {
    dialog.current.showModal();
    return () => stopper.abort();
  }, []);

  function save(replace) {
    setAnswer({});
    setCopied(false);
    call("save", { ...request, name, replace }, { signal: stopper.signal, onAnswer: setAnswer });
  }
  function rename(event) {
    setName(event.target.value);
    setAnswer(null);
  }
  const isSaving = answer !== null && !answer.done;
  const isSaved = answer?.rows != null;
  return html`<dialog ref=${dialog} onClose=${onClose} aria-label="Save manifest">
    <form onSubmit=${(event) => (event.preventDefault(), save(false))}>
      <h2>Save manifest</h2>
      <p class="small">
        It has every row that passes the filter${request.find && " and the search"}, in their stored order.
      </p>
      <label class="field">
        <input aria-label="File name" value=${name} onInput=${rename} disabled=${isSaving} spellcheck=${false} />
      </label>
      ${answer?.error && html`<p class="problem" role="alert">${answer.error}</p>`}
      ${answer?.exists && html`<p class="problem" role="alert">${answer.path} exists already.</p>`}
      ${isSaved && html`<p class="success" role="status">Wrote ${plural(answer.rows, "row")} to ${answer.path}</p>`}
      ${answer?.command &&
      html`<div class="command">
        <p class="small">The command for it</p>
        <button type="button" class="quiet"
          onClick=${() => navigator.clipboard.writeText(answer.command).then(() => setCopied(true))}>
          ${isCopied ? "Copied" : "Copy"}
        </button>
        <pre>${answer.command}</pre>
      </div>`}
      <footer>
        <button type="button" onClick=${() => dialog.current.close()}>${isSaved ? "Done" : "Cancel"}</button>
        ${answer?.exists && html`<button type="button" onClick=${() => save(true)}>Replace it</button>`}
        ${!isSaved && !answer?.exists &&
        html`<button class="primary" disabled=${isSaving}>${isSaving ? "Saving…" : "Save"}</button>`}
      </footer>
    </form>
  </dialog>`;
}
