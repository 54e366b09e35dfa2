// Follows Airflow's choice of light or dark. It runs before the first paint, so that the page does not flash.
"use strict";
{
  const root = document.documentElement;
  const follow = () => (root.dataset.theme = localStorage.getItem("theme") ?? "system");
  follow();
  addEventListener("storage", follow);
  root.classList.toggle("framed", parent !== window);
}
