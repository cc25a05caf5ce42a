// Panning and zooming, for the map and for a Bayes net.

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

// A picture has draw(isMoving), fit(), show(mark), point(event), and in space, turn(dx, dy).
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

  function on(target, type, action) {
    target.addEventListener(type, (event) => { action(event); redraw(); }, { passive: false });
  }

  const pressed = new Map();
  viewer.addEventListener("pointerdown", (event) => {
    pressed.set(event.pointerId, event);
    viewer.setPointerCapture(event.pointerId);
  });
  viewer.addEventListener("lostpointercapture", (event) => pressed.delete(event.pointerId));
  viewer.addEventListener("pointermove", (event) => {
    const last = pressed.get(event.pointerId);
    if (!last) return picture.point(event);
    pressed.set(event.pointerId, event);
    const [dx, dy] = [event.clientX - last.clientX, event.clientY - last.clientY];
    const other = [...pressed.values()].find((finger) => finger !== event);
    if (other) {
      const gap = (end) => 1 + Math.hypot(end.clientX - other.clientX, end.clientY - other.clientY);
      zoomAt(gap(event) / gap(last), other);
    } else if (picture.turn && event.buttons === 1 && !event.shiftKey) {
      picture.turn(dx, dy);
    } else {
      view.x -= dx / view.scale;
      view.y -= dy / view.scale;
    }
    redraw();
  });
  on(viewer, "wheel", (event) => {
    event.preventDefault();
    zoomAt(Math.exp(-event.deltaY * (event.deltaMode ? 0.06 : 0.002)), event);
  });
  on(document.getElementById("zoom-in"), "click", () => zoom(1.6));
  on(document.getElementById("zoom-out"), "click", () => zoom(1 / 1.6));
  on(document.getElementById("fit"), "click", picture.fit);
  for (const type of ["click", "change"]) on(document.getElementById("controls"), type, () => {});
  on(window, "resize", () => {});
  for (const button of document.querySelectorAll("[data-mark]")) {
    on(button, "click", () => {
      picture.show(Number(button.dataset.mark));
      viewer.scrollIntoView({ block: "nearest" });
    });
  }
  picture.fit();
  picture.draw(false);
}
