const REFRESH_INTERVAL_MS = 2000;
let lastHtml = document.getElementById("content").outerHTML;

async function fetchPage(url) {
  const errorBanner = document.getElementById("disconnected");
  try {
    const page = new DOMParser().parseFromString(await (await fetch(url)).text(), "text/html");
    errorBanner.hidden = true;
    return page;
  } catch {
    errorBanner.hidden = false;
    return null;
  }
}

// Keeps what the user has opened or is typing.
function replaceContent(newContent) {
  const content = document.getElementById("content");
  for (const details of content.querySelectorAll("details[open]")) {
    newContent.ownerDocument.getElementById(details.id)?.setAttribute("open", "");
  }
  const focused = document.activeElement;
  const [form, newForm] = [content, newContent].map((element) => element.querySelector("form"));
  if (form && newForm) newForm.replaceWith(form);
  content.replaceWith(newContent);
  if (focused.isConnected) focused.focus({ preventScroll: true });
}

async function refreshContent() {
  const startTime = performance.now();
  const newContent = document.hidden ? null : (await fetchPage(location.href))?.getElementById("content");
  if (newContent && newContent.outerHTML !== lastHtml) {
    lastHtml = newContent.outerHTML;
    replaceContent(newContent);
  }
  // A page that is slow to render is refreshed less often.
  continuePage(Math.max(REFRESH_INTERVAL_MS, Math.min(4 * (performance.now() - startTime), 15000)));
}

// The server ends each step of a scan after a second. This requests steps until the page is full.
async function continueScan() {
  for (let link; (link = document.querySelector("a[data-follow]")); ) {
    const page = await fetchPage(link.href);
    const matches = page?.getElementById("matches");
    if (!matches) return;
    document.getElementById("matches").append(...matches.children);
    document.getElementById("scan-footer").replaceWith(page.getElementById("scan-footer"));
  }
}

function continuePage(delayMs) {
  if (document.getElementById("content").dataset.refresh === "true") setTimeout(refreshContent, delayMs);
  else continueScan();
}

continuePage(REFRESH_INTERVAL_MS);
