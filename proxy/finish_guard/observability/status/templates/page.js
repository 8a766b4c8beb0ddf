// Fetches the current URL again and replaces the content, which keeps the scroll position and works under any prefix.
const REFRESH_INTERVAL_MS = 2000;
const FETCH_TIMEOUT_MS = 5000;

const banner = document.querySelector("#stale");
let updatedAt = Date.now();
let staleReason = ""; // Why the last refresh did not update the page.
let isPointerDown = false;

// Replacing the content would discard a text selection, the keyboard focus or a click in progress.
function isUserInteracting() {
  const main = document.querySelector("main");
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(main);
  return hasSelection || isPointerDown || main.querySelector(":focus-visible");
}

// Returns the new value of staleReason.
async function refreshContent() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
  const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || !newDocument.querySelector("#mode")) {
    return `Not updating: the response was HTTP ${response.status}, not this page.`;
  }
  if (isUserInteracting()) return "Paused while you use the page. Press Esc to resume.";
  for (const selector of ["#mode", "main"]) {
    document.querySelector(selector).replaceWith(newDocument.querySelector(selector));
  }
  updatedAt = Date.now();
  return "";
}

async function runRefreshLoop() {
  if (!document.hidden) {
    staleReason = await refreshContent().catch(() => "Not updating: the proxy does not respond.");
  }
  updateBanner();
  setTimeout(runRefreshLoop, REFRESH_INTERVAL_MS);
}

function formatAge(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return `${Math.floor(seconds / 3600)} h`;
}

// A separate timer also calls this, so the banner appears while a fetch is pending and after a system suspend.
function updateBanner() {
  const ageSeconds = Math.round((Date.now() - updatedAt) / 1000);
  const reason = staleReason || (ageSeconds * 1000 > FETCH_TIMEOUT_MS ? "Not updating." : "");
  const [reasonElement, ageElement] = banner.children;
  // A screen reader announces every assignment, even of the same text.
  if (reasonElement.textContent !== reason) reasonElement.textContent = reason;
  ageElement.textContent = `These numbers are ${formatAge(ageSeconds)} old.`;
  banner.hidden = !reason;
}

// navigator.clipboard exists only on HTTPS and localhost, and a shared proxy often uses neither.
function copyCode(button) {
  getSelection().selectAllChildren(button.parentElement.querySelector("code"));
  if (!document.execCommand("copy")) return; // The text stays selected, so the user can copy it manually.
  getSelection().removeAllRanges();
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), REFRESH_INTERVAL_MS);
}

addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copyCode(target);
});
addEventListener("pointerdown", ({ button, target }) => {
  isPointerDown = button === 0 && target.closest("main") !== null;
});
for (const eventName of ["pointerup", "pointercancel", "blur"]) {
  addEventListener(eventName, () => (isPointerDown = false));
}
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  getSelection().removeAllRanges();
  document.querySelector("main :focus")?.blur();
});
document.addEventListener("visibilitychange", updateBanner);
setInterval(updateBanner, 1000);
setTimeout(runRefreshLoop, REFRESH_INTERVAL_MS);
