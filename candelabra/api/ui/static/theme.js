// Set the chosen theme before the first paint, which a module would come too late for.
// From then on, settings.js keeps it up to date.

try {
  document.documentElement.dataset.theme = localStorage.getItem("candelabra.1.theme") ?? "";
} catch {} // the browser forbids storage, so there is no choice to follow
