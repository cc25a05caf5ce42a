// Panning and zooming, for the map and for a Bayes net.

const TAP_PIXELS = 5; // a finger is never quite still

const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
const viewer = document.getElementById("viewer");

// The picture's point (x, y) is at the middle of the viewer; y points down.
const view = { x: 0, y: 0, scale: 1 };

// Shows a box, but never enlarges past `mostScale`.
function frame(left, top, right, bottom, mostScale = Infinity) {
  view.x = (left + right) / 2;
  view.y = (top + bottom) / 2;
  const scales = [viewer.clientWidth / (right - left), viewer.clientHeight / (bottom - top)];
  view.scale = Math.min(0.92 * Math.min(...scales), mostScale);
  if (!Number.isFinite(view.scale)) view.scale = 100;
}

// A picture has draw(isMoving), fit(), show(mark), clear(), point(event), and in space,
// turn(dx, dy).
function attach(picture) {
  let isDue = false;
  let rest;
  function redraw() {
    clearTimeout(rest);
    if (isDue) return;
    isDue = true;
    requestAnimationFrame(() => {
      isDue = false;
      const isRough = picture.draw(true);
      if (isRough) rest = setTimeout(() => picture.draw(false), 200);
    });
  }

  // Keeps still the point that is at (x, y) pixels from the middle.
  function zoom(factor, x = 0, y = 0) {
    const scale = Math.min(Math.max(view.scale * factor, 1e-30), 1e12);
    view.x += x / view.scale - x / scale;
    view.y += y / view.scale - y / scale;
    view.scale = scale;
  }

  function zoomAt(factor, event) {
    const box = viewer.getBoundingClientRect();
    zoom(factor, event.clientX - box.x - box.width / 2, event.clientY - box.y - box.height / 2);
  }

  function pan(dx, dy) {
    view.x -= dx / view.scale;
    view.y -= dy / view.scale;
  }

  function on(target, type, action) {
    target.addEventListener(type, (event) => { action(event); redraw(); }, { passive: false });
  }

  const pressed = new Map();
  let tap = null; // where a press began, for as long as it is no drag
  let hasWheel = false; // until the viewer is clicked, the wheel scrolls the page
  viewer.addEventListener("pointerdown", (event) => {
    tap = pressed.size ? null : event;
    hasWheel = true;
    pressed.set(event.pointerId, event);
    viewer.setPointerCapture(event.pointerId);
  });
  viewer.addEventListener("pointerup", (event) => tap && picture.point(event));
  viewer.addEventListener("pointerleave", () => { hasWheel = false; });
  viewer.addEventListener("lostpointercapture", (event) => pressed.delete(event.pointerId));
  viewer.addEventListener("pointermove", (event) => {
    const last = pressed.get(event.pointerId);
    if (!last) return picture.point(event);
    if (tap && distance(event, tap) < TAP_PIXELS) return;
    tap = null;
    pressed.set(event.pointerId, event);
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    const other = [...pressed.values()].find((finger) => finger !== event);
    if (other) {
      pan(dx / 2, dy / 2); // with the point between the fingers
      zoomAt((1 + distance(event, other)) / (1 + distance(last, other)), {
        clientX: (event.clientX + other.clientX) / 2,
        clientY: (event.clientY + other.clientY) / 2,
      });
    } else if (picture.turn && event.buttons === 1 && !event.shiftKey) {
      picture.turn(dx, dy);
    } else {
      pan(dx, dy);
    }
    redraw();
  });
  // One finger that swipes up or down scrolls the page, and two never do.
  viewer.addEventListener("touchmove", (event) => {
    if (event.touches.length > 1 && event.cancelable) event.preventDefault();
  }, { passive: false });
  viewer.addEventListener("wheel", (event) => {
    if (!(hasWheel || event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    zoomAt(Math.exp(-event.deltaY * (event.deltaMode ? 0.06 : 0.002)), event);
    redraw();
  }, { passive: false });

  const clearButton = document.getElementById("clear");
  function clear() {
    picture.clear();
    clearButton.hidden = true;
  }
  on(clearButton, "click", clear);
  on(window, "keydown", (event) => event.key === "Escape" && clear());
  on(document.getElementById("zoom-in"), "click", () => zoom(1.6));
  on(document.getElementById("zoom-out"), "click", () => zoom(1 / 1.6));
  on(document.getElementById("fit"), "click", picture.fit);
  for (const type of ["click", "change"]) on(document.getElementById("controls"), type, () => {});
  // After Back, the browser restores the checkboxes only once the page is shown.
  for (const type of ["resize", "pageshow"]) on(window, type, () => {});
  for (const button of document.querySelectorAll("[data-mark]")) {
    on(button, "click", () => {
      picture.show(Number(button.dataset.mark));
      clearButton.hidden = false;
      viewer.scrollIntoView({ block: "nearest" });
    });
  }
  picture.fit();
  picture.draw(false);
}
