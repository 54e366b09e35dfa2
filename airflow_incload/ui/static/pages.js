// The server renders every page. This adds dialogs, the cell editor, and times in Airflow's chosen zone.
"use strict";

const $ = (selector, within = document) => within.querySelector(selector);
let opener = null; // the button or cell that the open dialog is about

function prepare() {
  const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
  const format = new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "medium" });
  for (const time of document.querySelectorAll("time.local")) time.textContent = format.format(new Date(time.dateTime));
  $("#grid td")?.setAttribute("tabindex", "0");
  const pending = $("main")?.dataset.pending;
  if (pending) refresh(pending);
}

async function refresh(url = location.href) {
  const response = await fetch(url, { headers: { Accept: "text/html" } });
  const main = $("main", new DOMParser().parseFromString(await response.text(), "text/html"));
  if (!main) return location.reload(); // the login has expired
  const [search, scrolled] = [$("input[type=search]:focus"), $(".scroll")?.scrollLeft];
  $("main").replaceWith(main);
  $(".scroll")?.scrollTo({ left: scrolled });
  if (search) {
    $("input[type=search]")?.replaceWith(search);
    search.focus();
  }
  prepare();
}

function toast(message) {
  const box = $("#toast");
  box.textContent = message;
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (box.textContent = ""), 6000);
}

// Dialogs

function open(dialog, from) {
  opener = from;
  $("form", dialog).reset();
  $("[role=alert]", dialog).hidden = true;
  dialog.showModal();
}

const cellOf = (td) => ({
  key: JSON.parse(td.parentElement.dataset.key),
  column: headOf(td).dataset.column,
  seen: td.dataset.seen ?? "",
});

const bodies = {
  rewind: ({ from, to }) => ({ confirmed: true, to: from.value === "value" ? to.value : null }),
  deleteLog: ({ keep }) => ({ confirmed: true, keep: keep.value }),
  revert: () => JSON.parse(opener.dataset.cell),
  cell: (fields, button) =>
    button === fields.revert ? cellOf(opener) : { ...cellOf(opener), value: fields.null.checked ? null : fields.text.value },
};

async function submit(form, button) {
  const body = JSON.stringify(bodies[form.dataset.kind](form.elements, button));
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": $("meta[name=csrf-token]").content };
  const alert = $("[role=alert]", form);
  form.ariaBusy = "true";
  const answer = await fetch(button?.getAttribute("formaction") ?? form.action, { method: "POST", headers, body })
    .then((response) => response.json())
    .catch(() => ({ error: "Airflow gave no answer. Reload to see whether the change was made." }));
  if (answer.message) {
    const [row, column] = [opener.parentElement.rowIndex, opener.cellIndex];
    await refresh();
    focusCell($("#grid")?.rows[row]?.cells[column]);
    toast(answer.message);
  } else {
    Object.assign(alert, { textContent: answer.error, hidden: false });
    form.dataset.refused = "true";
  }
  form.ariaBusy = "false";
}

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.kind) return;
  event.preventDefault();
  if (event.target.ariaBusy !== "true") submit(event.target, event.submitter);
});

// After a refusal the page may be out of date, as when someone else has edited the cell.
document.addEventListener("close", ({ target }) => $("form[data-refused]", target) && refresh(), true);

document.addEventListener("click", (event) => {
  const { target } = event;
  if (target.dataset.opens) open(document.getElementById(target.dataset.opens), target);
  if (target.matches("[data-close]")) target.closest("dialog").close();
  focusCell(target.closest("#grid td"));
  // One of Airflow's own pages belongs in Airflow's window and not in this frame, so its router is asked.
  const link = target.closest("a[data-airflow]");
  if (link && parent !== window && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    parent.history.pushState(null, "", link.href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  }
});

// The table

const headOf = (td) => $("#grid").rows[0].cells[td.cellIndex];

function focusCell(td) {
  if (!td?.matches("td")) return;
  $("#grid td[tabindex]")?.removeAttribute("tabindex");
  td.tabIndex = 0;
  td.focus();
}

function edit(td) {
  if (!td?.dataset.value) return;
  const dialog = $("#editor");
  const fields = $("form", dialog).elements;
  const value = JSON.parse(td.dataset.value);
  open(dialog, td);
  fields.text.value = value ?? "";
  fields.text.ariaLabel = headOf(td).dataset.column;
  fields.null.checked = value === null;
  fields.null.parentElement.hidden = headOf(td).dataset.nullable !== "true";
  fields.revert.hidden = !td.dataset.seen;
  $("[data-history]", dialog).textContent = td.title;
  const box = td.getBoundingClientRect();
  dialog.style.left = `${Math.max(0, Math.min(box.left - 8, innerWidth - dialog.offsetWidth - 16))}px`;
  dialog.style.top = `${Math.max(0, Math.min(box.top - 8, innerHeight - dialog.offsetHeight - 96))}px`;
  fields.text.select();
}

const steps = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

document.addEventListener("dblclick", ({ target }) => edit(target.closest("#grid td")));

document.addEventListener("input", ({ target }) => {
  if (target.matches("#editor textarea")) target.form.elements.null.checked = false;
  if (target.matches("#rewind [name=to]")) target.form.elements.from.value = "value";
});

document.addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (target.matches("#editor textarea, #editor [name=null]") && key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    target.form.requestSubmit($(".primary", target.form));
  } else if (target.matches("#grid td") && (key === "Enter" || key === "F2")) {
    event.preventDefault();
    edit(target);
  } else if (target.matches("#grid td") && key in steps && !event.altKey) {
    event.preventDefault();
    const [down, right] = steps[key];
    focusCell($("#grid").rows[target.parentElement.rowIndex + down]?.cells[target.cellIndex + right]);
  }
});

prepare();
