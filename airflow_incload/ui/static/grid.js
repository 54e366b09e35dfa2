// The table's keyboard and cell editor, and the form that corrects a rejected row.
"use strict";

const headOf = (td) => td.closest("table").rows[0].cells[td.cellIndex];

// The same cell of the same row on a later copy of the page, where a sort may have moved it.
function twinOf(td, main) {
  const row = $$("#grid tr", main).find((each) => each.dataset.key === td.parentElement.dataset.key);
  return [...(row?.cells ?? [])].find((each) => headOf(each).dataset.column === headOf(td).dataset.column);
}

// After a refusal has told of a newer value, saving again is a choice that was made knowing it.
async function catchUp(td) {
  const main = await fetched().catch(() => null);
  const twin = main && twinOf(td, main);
  if (!twin?.dataset.value) return;
  for (const name of ["value", "seen", "source"]) {
    if (name in twin.dataset) td.dataset[name] = twin.dataset[name];
    else delete td.dataset[name];
  }
  td.textContent = twin.textContent;
}

function focusCell(td) {
  if (!td?.matches("td")) return;
  $("#grid td[tabindex]")?.removeAttribute("tabindex");
  td.tabIndex = 0;
  td.focus();
}

// A text area turns every line's ending into LF, so each gets back the one that it had.
function typed(area, isNull, before) {
  const endings = before?.match(/\r\n?|\n/g) ?? ["\n"];
  let line = 0;
  return isNull.checked ? null : area.value.replace(/\n/g, () => endings[line++] ?? endings.at(-1));
}

function editOf(td, fields, button) {
  const cell = { key: JSON.parse(td.parentElement.dataset.key), column: headOf(td).dataset.column, seen: td.dataset.seen ?? "" };
  if (button === fields.revert) return cell;
  const before = JSON.parse(td.dataset.value);
  const value = typed(fields.text, fields.null, before);
  return value === before ? null : { ...cell, value, source_value: JSON.parse(td.dataset.source ?? td.dataset.value) };
}

function edit(td) {
  if (!td?.dataset.value) return;
  const dialog = $("#editor");
  const fields = $("form", dialog).elements;
  const value = JSON.parse(td.dataset.value);
  const { column, nullable, masked } = headOf(td).dataset;
  const key = Object.entries(JSON.parse(td.parentElement.dataset.key)).map((pair) => pair.join(" = "));
  open(dialog, td, `${column} of ${key.join(", ")}`, td.title);
  fields.text.value = value ?? "";
  fields.text.ariaLabel = column;
  $("#masked").textContent = masked ?? "";
  fields.null.checked = value === null;
  fields.null.parentElement.hidden = nullable !== "true";
  fields.revert.hidden = !td.dataset.seen;
  const box = td.getBoundingClientRect();
  dialog.style.left = `${Math.max(8, Math.min(box.left - 8, innerWidth - dialog.offsetWidth - 16))}px`;
  dialog.style.top = `${Math.max(0, Math.min(box.top - 8, innerHeight - dialog.offsetHeight - 96))}px`;
  fields.text.select();
}

const nullOf = (area) => area.form.elements.null ?? $("input", area.nextElementSibling);

function fillRecord(dialog, from) {
  const fields = JSON.parse(from.dataset.fields);
  for (const area of $$("[data-field]", dialog)) {
    area.value = fields[area.dataset.field] ?? "";
    nullOf(area).checked = (fields[area.dataset.field] ?? null) === null;
    if (area.dataset.field === from.dataset.column) area.select();
  }
}

// A field that the record omits stays omitted, unless the record is broken and so has none.
function changedFields(dialog, from) {
  const fields = JSON.parse(from.dataset.fields);
  const isBroken = Object.keys(fields).length === 0;
  const changed = [];
  for (const area of $$("[data-field]", dialog)) {
    const name = area.dataset.field;
    const value = typed(area, nullOf(area), fields[name]);
    if (isBroken || value !== (fields[name] ?? null)) changed.push([name, value]);
  }
  return Object.fromEntries(changed);
}

const steps = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

document.addEventListener("click", ({ target }) => focusCell(target.closest("#grid td")));
document.addEventListener("dblclick", ({ target }) => edit(target.closest("#grid td")));
document.addEventListener("input", ({ target }) => {
  if (target.matches("dialog textarea")) nullOf(target).checked = false;
});

document.addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (target.matches("dialog textarea, #editor [name=null]") && key === "Enter" && !event.shiftKey && !event.isComposing) {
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
