// A Bayes net, which is already laid out as SVG.

const net = document.getElementById("net");
const nodeAt = (number) => net.querySelector(`[data-node="${number}"]`);

function clear() {
  for (const lit of net.querySelectorAll(".lit")) lit.classList.remove("lit");
}

function light(number) {
  clear();
  const own = `[data-node="${number}"], [data-ends~="${number}"]`;
  for (const part of net.querySelectorAll(own)) part.classList.add("lit");
}

attach({
  clear,
  draw() {
    net.classList.toggle("far", view.scale < 0.15); // text too small to read is slow to set
    const middle = `translate(${viewer.clientWidth / 2} ${viewer.clientHeight / 2})`;
    net.setAttribute("transform", `${middle} scale(${view.scale}) translate(${-view.x} ${-view.y})`);
  },
  fit() {
    const box = net.getBBox();
    frame(box.x, box.y, box.x + box.width, box.y + box.height, 1.3);
  },
  show(number) {
    const { e: x, f: y } = nodeAt(number).transform.baseVal[0].matrix;
    const box = nodeAt(number).getBBox();
    frame(x, y, x + box.width, y + box.height, 1);
    light(number);
  },
  point(event) {
    const node = document.elementFromPoint(event.clientX, event.clientY)?.closest(".node");
    if (node) light(node.dataset.node);
  },
});
