// The server renders every page. This adds dialogs, and times in Airflow's chosen zone.
"use strict";

const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];
let opened = null; // the dialog that is open, and the button or cell that it is about
let isOutdated = false; // the page is to be fetched again once that dialog closes
const RETRY_MILLISECONDS = 3000;

function showTimes() {
  const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
  const clock = new Intl.DateTimeFormat("sv-SE", { timeZone, dateStyle: "short", timeStyle: "medium" });
  const zone = new Intl.DateTimeFormat("en-GB", { timeZone, timeZoneName: "short" });
  const local = (text) => `${clock.format(new Date(text))} ${zone.formatToParts(new Date(text)).at(-1).value}`;
  for (const time of $$("time")) {
    if (time.matches(".local")) time.textContent = local(time.dateTime);
    else time.title = local(time.dateTime);
  }
  for (const title of $$("title[data-time]")) title.textContent = local(title.dataset.time) + title.dataset.rest;
}

function prepare() {
  showTimes();
  $("#grid td")?.setAttribute("tabindex", "0");
  const pending = $("main")?.dataset.pending;
  if (pending) fillIn(pending);
}

async function fillIn(url, isRetry = false) {
  try {
    await refresh(url);
    if (isRetry) toast("");
  } catch {
    toast("Airflow gave no answer, so some streams are not checked yet. Trying again.", true);
    setTimeout(fillIn, RETRY_MILLISECONDS, url, true);
  }
}

async function fetched(url = location.href) {
  const response = await fetch(url, { headers: { Accept: "text/html" } });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.status >= 500 && !page.body.dataset.home) throw new Error(`HTTP ${response.status}`); // as from a proxy
  return $("main", page);
}

async function refresh(url) {
  const main = await fetched(url);
  isOutdated = Boolean($("dialog[open]")); // what is being typed there must stay
  if (isOutdated) return;
  if (!main) return location.reload(); // the login has expired
  const search = $("input[type=search]:focus");
  const scrolled = $(".scroll")?.scrollLeft;
  const cell = $("#grid td:focus");
  const twin = cell && twinOf(cell, main);
  $("main").replaceWith(main);
  $(".scroll")?.scrollTo({ left: scrolled });
  if (search) {
    $("input[type=search]")?.replaceWith(search);
    search.focus();
  }
  prepare();
  focusCell(twin);
}

// A refusal stays until it is clicked, or until something else succeeds.
function toast(message, isRefusal = false) {
  const box = $("#toast");
  Object.assign(box, { textContent: message, className: isRefusal ? "refused" : "" });
  clearTimeout(toast.timer);
  if (!isRefusal) toast.timer = setTimeout(() => (box.textContent = ""), 6000);
}

function open(dialog, from, subject = from.dataset.subject, history = from.dataset.history) {
  opened = { dialog, from, subject };
  $("form", dialog).reset();
  $("form", dialog).ariaBusy = "false";
  $("[role=alert]", dialog).hidden = true;
  for (const each of $$("[data-subject]", dialog)) each.textContent = subject;
  for (const each of $$("[data-history]", dialog)) each.textContent = history;
  dialog.showModal();
  if (from.dataset.fields) fillRecord(dialog, from);
}

const bodies = {
  confirm: () => ({ confirmed: true }),
  rewind: ({ from, to }) => ({ confirmed: true, to: from.value === "value" ? to.value : null }),
  deleteLog: ({ keep }) => ({ confirmed: true, keep: keep.value }),
  given: () => JSON.parse(opened.from.dataset.body),
  correction: () => ({ ...bodies.given(), fields: changedFields(opened.dialog, opened.from) }),
  cell: (fields, button) => editOf(opened.from, fields, button),
};

// The dialog may be closed and opened for something else before the answer comes.
async function submit(form, button) {
  const mine = form.closest("dialog") ? opened : null;
  const body = bodies[form.dataset.kind](form.elements, button);
  if (!body) return mine.dialog.close();
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": $("meta[name=csrf-token]").content };
  form.ariaBusy = "true";
  const request = { method: "POST", headers, body: JSON.stringify(body) };
  const answer = await fetch(button?.getAttribute("formaction") ?? form.action, request)
    .then(async (response) => ({ status: response.status, ...(await response.json()) }))
    .catch(() => ({ error: "Airflow gave no answer. Reload to see whether the change was made." }));
  if (answer.status === 409 && mine?.from.matches("td")) await catchUp(mine.from);
  const isStillOpen = mine && mine === opened && mine.dialog.open;
  if (isStillOpen || !mine) form.ariaBusy = "false";
  if (answer.message) {
    if (isStillOpen) mine.dialog.close();
    const isShown = await refresh().then(() => true, () => false);
    toast(isShown ? answer.message : `${answer.message} Reload to see it.`);
  } else if (isStillOpen) {
    Object.assign($("[role=alert]", form), { textContent: answer.error, hidden: false });
    $("footer", form).scrollIntoView({ block: "nearest" }); // a long form would hide the refusal
    isOutdated ||= answer.status !== 401;
  } else {
    toast(`${mine?.subject ?? "That"} was not saved. ${answer.error}`, true);
  }
}

document.addEventListener("submit", (event) => {
  if (!event.target.dataset.kind) return;
  event.preventDefault();
  if (event.target.ariaBusy !== "true") submit(event.target, event.submitter);
});

document.addEventListener("close", () => isOutdated && refresh(), true);

document.addEventListener("click", ({ target }) => {
  if (target.dataset.opens) open(document.getElementById(target.dataset.opens), target);
  if (target.matches("[data-close]")) target.closest("dialog").close();
  if (target.matches("#toast")) Object.assign(target, { textContent: "", className: "" });
});

document.addEventListener("input", ({ target }) => {
  if (target.matches("#rewind [name=to]")) target.form.elements.from.value = "value";
});

addEventListener("storage", showTimes);

prepare();
if ($("[data-place]")) scrollTo(0, $("[data-place]").offsetTop - 12);
