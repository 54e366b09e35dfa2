// Inside Airflow these pages are in a frame. Airflow's own address says which one it shows, and only that has a history.
"use strict";
if (parent !== window && frameElement) {
  const home = document.body.dataset.home;
  const outer = parent.location;
  const here = () => location.pathname + location.search;
  const entry = () => outer.pathname.match(/^.*?\/plugin\/incload(?=\/|$)/)?.[0];
  // Under the navigation's entry, Airflow 3.3 keeps the frame's path in its own. Elsewhere it is in the query.
  const isInPath = () => entry() && outer.pathname.length > entry().length + 1;
  const isOurs = (url) => url.origin === location.origin && url.pathname.startsWith(home);

  // Airflow changes its address some time before it removes the frame, or gives it to another DAG.
  function viewOfAddress() {
    if (entry()) return "nav";
    return outer.pathname.endsWith("/plugin/incload-streams") ? "tab" : null;
  }
  const view = (frameElement.dataset.view ||= viewOfAddress() || "");
  const start = () => new URL(view === "tab" ? frameElement.src : home, location.origin);
  const dagOf = (path) => decodeURIComponent(path.match(/\/dags\/([^/]+)/)?.[1] ?? "");
  const isShown = () => view === viewOfAddress() && (view === "nav" || dagOf(outer.pathname) === dagOf(start().pathname));
  const belongsHere = (url) => isOurs(url) && (view === "nav" || dagOf(url.pathname) === dagOf(start().pathname));
  document.documentElement.classList.toggle("in-tab", view === "tab");

  function route(address) {
    parent.history.pushState(null, "", address);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  }

  function go(url) {
    const path = url.pathname + url.search;
    if (!isShown()) return;
    if (path === here()) return location.reload();
    route(isInPath() ? entry() + path : `${outer.pathname}?${new URLSearchParams({ at: path })}`);
    follow();
  }

  // The frame's name remembers the last address that it followed, since that may have led on to another.
  function follow() {
    if (!isShown()) return;
    if (isInPath()) {
      window.name = "";
      return;
    }
    const asked = new URL(new URLSearchParams(outer.search).get("at") ?? start(), location.origin);
    const wanted = belongsHere(asked) ? asked : start();
    if (window.name === wanted.href) return;
    window.name = wanted.href;
    if (wanted.href !== location.href) location.replace(wanted);
  }

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href]:not([download])");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (link.matches("[data-airflow]")) route(link.href);
    else go(new URL(link.href));
  });

  document.addEventListener("submit", (event) => {
    if (event.target.method !== "get") return;
    event.preventDefault();
    go(new URL(`?${new URLSearchParams(new FormData(event.target))}`, event.target.action));
  });

  follow();
  setInterval(follow, 150); // Airflow's router tells a frame nothing
}
