// The map, on a canvas. Only what is in view is drawn, and while it moves, only a part of that.

const MOST_PIXELS_MOVING = 400000; // the length of a layer's lines, with 6 more for each
const MOST_DIRECTIONS = 2000; // more would hide the cameras
const DIRECTION_PIXELS = 18;
const LINES_AT_ONCE = 64; // a canvas is slow on one long path

const data = JSON.parse(document.getElementById("data").textContent);

function decoded(text, Type) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length);
  for (let k = 0; k < letters.length; k++) bytes[k] = letters.charCodeAt(k);
  return new Type(bytes.buffer);
}

// `xyz` is relative to data.origin, and `pixels` is where each variable was last drawn.
function positions(text) {
  const xyz = decoded(text, Float32Array);
  return { xyz, pixels: new Float64Array((xyz.length / 3) * 2) };
}

const [end, start] = [positions(data.xyz), positions(data.startXyz)];
const cloud = positions(data.cloudXyz);
const ids = decoded(data.ids, BigUint64Array);
const layers = data.layers.map((layer, number) => ({
  ...layer,
  pairs: decoded(layer.pairs, Uint32Array),
  toggle: document.querySelector(`[data-layer="${number}"]`),
}));
const variableLayers = layers.filter(({ kind }) =>
  ["path", "poses", "cameras", "points"].includes(kind));
const directions = decoded(data.directions, Float32Array); // in which each camera looks
const imageNames = new Map(data.imageNames);
const canvas = viewer.querySelector("canvas");
const pen = canvas.getContext("2d");
const tip = document.getElementById("tip");
const isSpatial = data.dimensions === 3;
const angles = isSpatial ? { yaw: -0.5, tilt: 1.05 } : { yaw: 0, tilt: 0 };
let marked = new Uint32Array();

// The world's directions that point right and down on the screen, and toward the viewer.
function screenAxes() {
  const [c, s] = [Math.cos(angles.yaw), Math.sin(angles.yaw)];
  const [ct, st] = [Math.cos(angles.tilt), Math.sin(angles.tilt)];
  const signs = [1, 1, data.upSign];
  return [[c, -s, 0], [-s * ct, -c * ct, -st], [-s * st, -c * st, ct]].map((own) =>
    [0, 1, 2].map((axis) => own[data.axes.indexOf(axis)] * signs[data.axes.indexOf(axis)]));
}

const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const placeOf = (variable) => end.xyz.subarray(3 * variable, 3 * variable + 3);
let depth = 0; // of the point at the middle of the view, about which the map turns

function project({ xyz, pixels }) {
  const [[rx, ry, rz], [dx, dy, dz]] = screenAxes();
  const [middleX, middleY] = [viewer.clientWidth / 2, viewer.clientHeight / 2];
  for (let at = 0, to = 0; at < xyz.length; at += 3, to += 2) {
    const x = xyz[at], y = xyz[at + 1], z = xyz[at + 2];
    pixels[to] = (rx * x + ry * y + rz * z - view.x) * view.scale + middleX;
    pixels[to + 1] = (dx * x + dy * y + dz * z - view.y) * view.scale + middleY;
  }
}

// The places in `pairs` of the lines that may cross the view, and the work of drawing them.
function inView(pairs, pixels) {
  const [width, height] = [viewer.clientWidth, viewer.clientHeight];
  const found = new Uint32Array(pairs.length / 2);
  let count = 0, work = 0;
  for (let at = 0; at < pairs.length; at += 2) {
    const a = 2 * pairs[at], b = 2 * pairs[at + 1];
    const ax = pixels[a], ay = pixels[a + 1], bx = pixels[b], by = pixels[b + 1];
    if (Math.max(ax, bx) >= 0 && Math.min(ax, bx) <= width
        && Math.max(ay, by) >= 0 && Math.min(ay, by) <= height) {
      found[count++] = at;
      work += 6 + Math.min(Math.abs(ax - bx) + Math.abs(ay - by), width);
    }
  }
  return [found.subarray(0, count), work];
}

// Returns whether it left some out.
function drawLayer({ kind, colour, opacity, pairs }, pixels, isMoving) {
  const [shown, work] = inView(pairs, pixels);
  const stride = isMoving ? Math.ceil(work / MOST_PIXELS_MOVING) : 1;
  const isFew = shown.length < 1500;
  const side = { points: 1.3, start: 1.3, cloud: 1, mark: 3 }[kind] ?? 2;
  const size = shown.length < 300 ? side + 4 : isFew ? side + 2 : side;
  pen.strokeStyle = pen.fillStyle = colour;
  pen.globalAlpha = shown.length < 60 ? 1 : opacity;
  const boldWidth = { path: 1.5, mark: 3.5 }[kind] ?? 1;
  pen.lineWidth = isFew ? boldWidth : 1 / devicePixelRatio; // hairlines are many times quicker
  const marksEnds = (kind === "path" || kind === "closures") && shown.length < 400;
  const radius = kind === "path" ? 1.5 : 2.5; // a solved loop closure may have no length
  pen.beginPath();
  for (let k = 0, lines = 0; k < shown.length; k += stride) {
    const a = 2 * pairs[shown[k]], b = 2 * pairs[shown[k] + 1];
    if (a === b) {
      pen.fillRect(pixels[a] - size / 2, pixels[a + 1] - size / 2, size, size);
      continue;
    }
    for (const at of marksEnds ? [a, b] : []) {
      pen.fillRect(pixels[at] - radius, pixels[at + 1] - radius, 2 * radius, 2 * radius);
    }
    pen.moveTo(pixels[a], pixels[a + 1]);
    pen.lineTo(pixels[b], pixels[b + 1]);
    if (++lines % LINES_AT_ONCE === 0) {
      pen.stroke();
      pen.beginPath();
    }
  }
  pen.stroke();
  return stride > 1;
}

// A line from each of a layer's cameras, in the direction in which it looks.
function drawDirections({ colour, pairs }) {
  const [shown] = inView(pairs, end.pixels);
  if (shown.length > MOST_DIRECTIONS) return;
  const [right, down] = screenAxes();
  Object.assign(pen, { globalAlpha: 1, lineWidth: 1, strokeStyle: colour });
  pen.beginPath();
  for (const variable of new Set(Array.from(shown).flatMap((at) => [pairs[at], pairs[at + 1]]))) {
    const ahead = directions.subarray(3 * variable, 3 * variable + 3);
    const x = end.pixels[2 * variable], y = end.pixels[2 * variable + 1];
    pen.moveTo(x, y);
    pen.lineTo(x + DIRECTION_PIXELS * dot(right, ahead), y + DIRECTION_PIXELS * dot(down, ahead));
  }
  pen.stroke();
}

// A ruler, and the directions of the world's axes.
function drawScale() {
  const power = 10 ** Math.floor(Math.log10(140 / view.scale));
  const length = power * [5, 2, 1].find((digit) => digit * power * view.scale <= 141);
  const [right, down] = screenAxes();
  const [x, y] = [42, viewer.clientHeight - 42];
  Object.assign(pen, { globalAlpha: 1, lineWidth: 1, strokeStyle: "#22272e", fillStyle: "#22272e" });
  Object.assign(pen, { font: "12px sans-serif", textAlign: "center", textBaseline: "middle" });
  pen.beginPath();
  for (let axis = 0; axis < data.dimensions; axis++) {
    pen.moveTo(x, y);
    pen.lineTo(x + 24 * right[axis], y + 24 * down[axis]);
    pen.fillText("xyz"[axis], x + 32 * right[axis], y + 32 * down[axis]);
  }
  pen.stroke();
  const left = viewer.clientWidth - 20 - length * view.scale;
  pen.fillRect(left, y + 24, length * view.scale, 2);
  pen.fillText(Number(length.toPrecision(1)), left + (length * view.scale) / 2, y + 14);
}

function draw(isMoving) {
  canvas.width = viewer.clientWidth * devicePixelRatio;
  canvas.height = viewer.clientHeight * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  project(end);
  if (layers.some((layer) => layer.kind === "start" && layer.toggle.checked)) project(start);
  project(cloud);
  const mark = { kind: "mark", colour: "#e6189b", opacity: 1, pairs: marked };
  let isRough = false;
  for (const layer of [...layers.filter((own) => own.toggle.checked), mark]) {
    if (drawLayer(layer, ({ start, cloud }[layer.kind] ?? end).pixels, isMoving)) isRough = true;
  }
  for (const layer of directions.length ? variableLayers : []) {
    if (layer.kind !== "points" && layer.toggle.checked) drawDirections(layer);
  }
  if (marked.length <= 8) {
    pen.strokeStyle = mark.colour;
    pen.lineWidth = 2;
    for (const variable of marked) {
      pen.beginPath();
      pen.arc(end.pixels[2 * variable], end.pixels[2 * variable + 1], 9, 0, 2 * Math.PI);
      pen.stroke();
    }
  }
  drawScale();
  if (isMoving) tip.hidden = true;
  return isRough;
}

// Brings some places into view, with a margin in the map's units.
function framePlaces(places, margin) {
  const axes = screenAxes();
  const [low, high] = [[Infinity, Infinity, Infinity], [-Infinity, -Infinity, -Infinity]];
  for (const place of places) {
    for (let k = 0; k < 3; k++) {
      low[k] = Math.min(low[k], dot(axes[k], place) - margin);
      high[k] = Math.max(high[k], dot(axes[k], place) + margin);
    }
  }
  frame(low[0], low[1], high[0], high[1]);
  depth = (low[2] + high[2]) / 2;
}

function fit() {
  const isInside = (variable) =>
    [0, 1, 2].every((k) => Math.abs(end.xyz[3 * variable + k]) <= 0.501 * data.extent[k] + 1e-9);
  const places = Array.from(ids.keys()).filter(isInside).map(placeOf);
  // The cloud is in random order, so its first points show its extent, and seldom a stray one.
  for (let at = 0; at < Math.min(cloud.xyz.length, 3000); at += 3) {
    places.push(cloud.xyz.subarray(at, at + 3));
  }
  framePlaces(places, 0);
}

function show(number) {
  marked = decoded(data.marks[number], Uint32Array);
  framePlaces(Array.from(marked, placeOf), Math.max(...data.extent) / Math.max(8, Math.sqrt(ids.length) / 5));
}

function turn(dx, dy) {
  const before = screenAxes();
  const middle = [0, 1, 2].map((k) => dot(before.map((axis) => axis[k]), [view.x, view.y, depth]));
  angles.yaw += dx / 160;
  angles.tilt = Math.min(Math.max(angles.tilt - dy / 160, 0), Math.PI);
  [view.x, view.y, depth] = screenAxes().map((axis) => dot(axis, middle));
}

// The nearest of some variables to a pixel, or -1 if none is within reach.
function nearestOf(lists, x, y) {
  let nearest = -1, least = 12 * 12;
  for (const variables of lists) {
    for (const variable of variables) {
      const dx = end.pixels[2 * variable] - x, dy = end.pixels[2 * variable + 1] - y;
      if (dx * dx + dy * dy < least) [nearest, least] = [variable, dx * dx + dy * dy];
    }
  }
  return nearest;
}

function point({ offsetX, offsetY }) {
  const shown = variableLayers.filter((layer) => layer.toggle.checked).map((layer) => layer.pairs);
  let nearest = nearestOf([marked], offsetX, offsetY);
  if (nearest < 0) nearest = nearestOf(shown, offsetX, offsetY);
  tip.hidden = nearest < 0;
  if (tip.hidden) return;
  const [name] = data.families.find(([, stop]) => nearest < stop);
  const digits = Math.min(Math.max(5 - Math.ceil(Math.log10(Math.max(...data.extent) || 1)), 2), 12);
  const place = data.origin.map((own, k) => (own + placeOf(nearest)[k]).toFixed(digits));
  tip.textContent = `${name}[${ids[nearest]}]  ${place.slice(0, data.dimensions).join(", ")}`;
  if (imageNames.has(nearest)) tip.textContent += `\n${imageNames.get(nearest)}`;
  tip.style.left = `${Math.max(Math.min(offsetX + 12, viewer.clientWidth - tip.offsetWidth), 0)}px`;
  tip.style.top = `${Math.max(offsetY - tip.offsetHeight - 8, 0)}px`;
}

viewer.addEventListener("pointerleave", (event) => {
  if (event.pointerType === "mouse") tip.hidden = true; // a finger leaves as soon as it has tapped
});
document.getElementById("above")?.addEventListener("click", () => {
  Object.assign(angles, { yaw: 0, tilt: 0 });
  fit();
});
const clear = () => { marked = new Uint32Array(); };
attach({ draw, fit, show, clear, point, turn: isSpatial ? turn : null });
