// The three-plane viewer. The node renders each slice; this module tracks the position and requests the images.
const WHEEL_STEP_MM = 2;
const ARROW_STEP_MM = 1;
const PAGE_STEP_MM = 10;
// The drag distances that shift the window level by one window width, and that scale the width by e.
const LEVEL_DRAG_PIXELS = 300;
const WIDTH_DRAG_PIXELS = 200;

const viewer = document.getElementById("viewer");
const view = JSON.parse(viewer.dataset.view);
const form = viewer.querySelector("form");
// The intersection of the three planes, in LPS coordinates of the fixed image.
const positionMm = view.focus_mm.map(Math.round);

const panes = [...viewer.querySelectorAll("figure")].map((figure) => {
  const [normal, down, right] = view.planes[figure.id].direction;
  return {
    figure,
    image: figure.querySelector("img"),
    normalAxis: normal.indexOf(1),
    down,
    right,
    requestedUrl: "",
    isLoading: false,
  };
});
let activePane = panes[0];

function computeDotProduct(first, second) {
  return first.reduce((sum, value, axis) => sum + value * second[axis], 0);
}

function updateCrosshair(pane) {
  const relativeOffset = positionMm.map((value, axis) => (value - view.center_mm[axis]) / view.side_length_mm);
  const { style } = pane.figure.querySelector(".crosshair");
  style.left = `${50 + 100 * computeDotProduct(relativeOffset, pane.right)}%`;
  style.top = `${50 + 100 * computeDotProduct(relativeOffset, pane.down)}%`;
}

// Each pane has one request in flight at most, so that fast scrolling skips slices instead of queueing them.
function requestSlice(pane) {
  const slicePositionMm = positionMm[pane.normalAxis];
  const query = new URLSearchParams([...new FormData(form), ["plane", pane.figure.id], ["at", slicePositionMm]]);
  const url = `${viewer.dataset.sliceUrl}?${query}`;
  if (pane.isLoading || pane.requestedUrl === url || !form.checkValidity()) return;

  const finishRequest = (caption) => {
    pane.figure.querySelector("output").value = caption;
    pane.isLoading = false;
    updatePanes();
  };
  pane.image.onload = () => finishRequest(`${"xyz"[pane.normalAxis]} = ${slicePositionMm} mm, ${query.get("stage")}`);
  pane.image.onerror = () => finishRequest("could not be loaded");
  pane.isLoading = true;
  pane.requestedUrl = url;
  pane.image.src = url;
}

function updatePanes() {
  for (const pane of panes) {
    pane.figure.classList.toggle("active", pane === activePane);
    updateCrosshair(pane);
    requestSlice(pane);
  }
}

function scrollSlices(pane, distanceMm) {
  const axis = pane.normalAxis;
  const minMm = view.center_mm[axis] - view.side_length_mm / 2;
  const maxMm = view.center_mm[axis] + view.side_length_mm / 2;
  positionMm[axis] = Math.round(Math.min(Math.max(positionMm[axis] + distanceMm, minMm), maxMm));
  activePane = pane;
}

function moveToPointer(pane, event) {
  const bounds = pane.image.getBoundingClientRect();
  const rightFraction = (event.clientX - bounds.left) / bounds.width - 0.5;
  const downFraction = (event.clientY - bounds.top) / bounds.height - 0.5;
  for (const axis of positionMm.keys()) {
    if (axis === pane.normalAxis) continue;
    const relativeOffset = rightFraction * pane.right[axis] + downFraction * pane.down[axis];
    positionMm[axis] = Math.round(view.center_mm[axis] + view.side_length_mm * relativeOffset);
  }
}

function adjustMovingWindow({ movementX, movementY }) {
  const { moving_level: levelInput, moving_width: widthInput } = form.elements;
  const level = Number(levelInput.value);
  const width = Number(widthInput.value);
  levelInput.value = Number((level + (movementY * width) / LEVEL_DRAG_PIXELS).toPrecision(4));
  widthInput.value = Number((width * Math.exp(movementX / WIDTH_DRAG_PIXELS)).toPrecision(4));
}

function focusAdjacentPane(step) {
  panes.at((panes.indexOf(activePane) + step) % panes.length).figure.focus();
}

function handlePointer(pane, event) {
  const isPrimaryButtonPressed = event.buttons === 1;
  if (!isPrimaryButtonPressed) return;
  if (event.shiftKey) adjustMovingWindow(event);
  else moveToPointer(pane, event);
  updatePanes();
}

for (const pane of panes) {
  pane.figure.addEventListener("wheel", (event) => {
    event.preventDefault();
    scrollSlices(pane, -WHEEL_STEP_MM * Math.sign(event.deltaY));
    updatePanes();
  });
  pane.figure.addEventListener("focus", () => {
    activePane = pane;
    updatePanes();
  });
  pane.image.addEventListener("pointerdown", (event) => handlePointer(pane, event));
  pane.image.addEventListener("pointermove", (event) => handlePointer(pane, event));
}

const shortcuts = {
  ArrowUp: () => scrollSlices(activePane, ARROW_STEP_MM),
  ArrowDown: () => scrollSlices(activePane, -ARROW_STEP_MM),
  PageUp: () => scrollSlices(activePane, PAGE_STEP_MM),
  PageDown: () => scrollSlices(activePane, -PAGE_STEP_MM),
  ArrowLeft: () => focusAdjacentPane(-1),
  ArrowRight: () => focusAdjacentPane(1),
  ",": () => form.elements.mix.stepDown(),
  ".": () => form.elements.mix.stepUp(),
};
for (const input of form.querySelectorAll("[data-shortcut]")) shortcuts[input.dataset.shortcut] = () => input.click();

document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("select, input:not([type=radio], [type=checkbox])");
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || hasModifier || !(event.key in shortcuts)) return;
  event.preventDefault();
  shortcuts[event.key]();
  updatePanes();
});
form.addEventListener("input", updatePanes);
updatePanes();
