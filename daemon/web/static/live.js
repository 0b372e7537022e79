// Keeps the elements marked data-live up to date by fetching the page again and replacing their content.
const REFRESH_INTERVAL_MS = 2000;
const liveElements = [...document.querySelectorAll("[data-live]")];

async function refreshElements() {
  // X-Live tells the node that this request is not user activity, so the session can still time out.
  const response = await fetch(location.href, { headers: { "X-Live": "1" } });
  if (response.redirected) return location.assign("/login");
  if (response.status === 404) return location.reload();
  const latestPage = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const element of liveElements) {
    const latestElement = latestPage.getElementById(element.id);
    // The images and buttons must belong to the result that the text describes.
    if (latestElement.dataset.reloadOn !== element.dataset.reloadOn) return location.reload();
    if (latestElement.innerHTML !== element.innerHTML) element.replaceChildren(...latestElement.childNodes);
  }
}

while (liveElements.length) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_INTERVAL_MS));
  if (document.hidden) continue;
  const offlineWarning = document.getElementById("offline");
  try {
    await refreshElements();
    offlineWarning.hidden = true;
  } catch {
    offlineWarning.hidden = false;
  }
}
