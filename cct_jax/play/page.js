// One message is in flight at a time, so a key is never queued behind older frames.
const $ = (id) => document.getElementById(id);
const ARROWS = { ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };
const socket = new WebSocket(`ws://${location.host}/game`);
socket.binaryType = "arraybuffer";

const arrived = [];
let wake = () => {};
socket.onmessage = ({ data }) => {
  arrived.push(typeof data === "string" ? JSON.parse(data) : data);
  wake();
};
socket.onclose = () => say("The server has stopped. Start cct-play again, and reload.", true);

async function receive() {
  while (!arrived.length) await new Promise((resolve) => (wake = resolve));
  const answer = arrived.shift();
  if (answer.error) throw new Error(answer.error);
  return answer;
}

function ask(message) {
  socket.send(JSON.stringify(message));
  return receive();
}

function say(text, isError = false) {
  $("status").textContent = text;
  $("status").className = isError ? "error" : "";
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const { setup } = await receive();
const canvases = [$("model"), $("truth")].slice(0, setup.views);
const held = new Set(); // buttons, in the order that they were pressed
const tapped = new Set(); // so that a press between two frames still counts
const commands = [];
let paused = false;
let shownAt = [];
let frames = 0;

function show(bytes) {
  const rgb = new Uint8Array(bytes);
  const image = new ImageData(setup.width * setup.views, setup.height);
  image.data.fill(255);
  for (let from = 0, to = 0; from < rgb.length; from++, to++) {
    if (to % 4 === 3) to++;
    image.data[to] = rgb[from];
  }
  canvases.forEach((canvas, view) =>
    canvas.getContext("2d").putImageData(image, -view * setup.width, 0),
  );
}

function press(button, isDown) {
  if (isDown) {
    held.add(button);
    tapped.add(button);
  } else held.delete(button);
  button.element.classList.toggle("held", isDown);
}

function nextAction() {
  const pressed = [...tapped, ...held];
  tapped.clear();
  if (!setup.rest && !pressed.length) return null;
  const row = [...(setup.rest ?? [])];
  for (const slider of setup.sliders) row[slider.part] = slider.input.valueAsNumber;
  for (const button of pressed) row[button.part] = button.value;
  return row;
}

function hint() {
  if (paused) return "Paused.";
  if (!setup.rest) return "Hold a key. This model has no action for standing still, so it waits.";
  return setup.buttons.length + setup.sliders.length ? "Playing." : "This model takes no actions.";
}

async function step(action) {
  const slow = setTimeout(() => say("Compiling or computing…"), 500);
  try {
    show(await ask({ step: action }));
  } finally {
    clearTimeout(slow);
  }
  const now = performance.now();
  shownAt = [...shownAt.filter((time) => time > now - 2000), now];
  const rate = (1000 * (shownAt.length - 1)) / (now - shownAt[0]) || 0;
  $("rate").textContent = `frame ${++frames}, at ${rate.toFixed(0)} a second`;
  dispatchEvent(new CustomEvent("frame", { detail: action }));
}

async function reset(another) {
  show(await ask({ reset: another }));
  frames = 0;
  $("rate").textContent = "frame 0";
}

async function save() {
  say("Saving…");
  const video = new Blob([await ask({ save: fps() })], { type: "video/mp4" });
  element("a", { href: URL.createObjectURL(video), download: "played.mp4" }).click();
}

function fps() {
  return $("fps").validity.valid ? $("fps").valueAsNumber : 30;
}

function setPaused(value) {
  paused = value;
  $("pause").textContent = paused ? "Go on" : "Pause";
}

document.title = $("title").textContent = setup.title;
for (const canvas of canvases) {
  Object.assign(canvas, { width: setup.width, height: setup.height });
  canvas.parentElement.hidden = false;
}
for (const button of setup.buttons) {
  const keys = button.keys.map((key) => ARROWS[key] ?? key.replace(/^(Key|Digit)/, ""));
  button.element = element("button", {}, button.name, ...keys.map((key) => element("kbd", {}, key)));
  button.element.onpointerdown = () => press(button, true);
  button.element.onpointerup = button.element.onpointerleave = () => press(button, false);
  $("buttons").append(button.element);
}
for (const slider of setup.sliders) {
  const { min, max, step, name } = slider;
  const reading = element("output", {});
  slider.input = element("input", { type: "range", min, max, step, value: setup.rest[slider.part] });
  slider.input.oninput = () => (reading.textContent = +slider.input.valueAsNumber.toPrecision(4));
  slider.input.oninput();
  $("sliders").append(element("label", {}, name, slider.input, reading));
}
onkeydown = onkeyup = (event) => {
  const isDown = event.type === "keydown";
  const isForUs = !(event.target.type === "number" || event.ctrlKey || event.metaKey || event.altKey);
  const button = setup.buttons.find(({ keys }) => keys.includes(event.code));
  if (!button || (isDown && !isForUs)) return;
  event.preventDefault();
  if (!event.repeat) press(button, isDown);
};
onblur = () => setup.buttons.forEach((button) => press(button, false));

Object.assign($("steps"), { value: setup.steps, max: setup.most_steps });
Object.assign($("guidance"), { value: setup.guidance ?? 1, disabled: setup.guidance === null });
$("steps").onchange = $("guidance").onchange = ({ target }) => {
  target.blur();
  commands.push(() => ask({ steps: $("steps").value, guidance: $("guidance").value }));
};
$("fps").onchange = ({ target }) => target.blur();
$("reset").onclick = () => commands.push(() => reset(false));
$("another").onclick = () => commands.push(() => reset(true));
$("save").onclick = () => commands.push(save);
$("pause").onclick = () => commands.push(() => setPaused(!paused));

show(await receive());
say(hint());
for (let due = performance.now(); socket.readyState === WebSocket.OPEN; ) {
  try {
    const command = commands.shift();
    const action = command || paused || document.hidden ? null : nextAction();
    if (command || action) {
      await (command ? command() : step(action));
      say(hint());
    }
    if (paused) tapped.clear();
    // A late frame is made up for, but only by one.
    due = action ? Math.max(due + 1000 / fps(), performance.now() - 1000 / fps()) : performance.now() + 5;
  } catch (error) {
    setPaused(true);
    say(error.message, true);
  }
  await new Promise((resolve) => setTimeout(resolve, due - performance.now()));
}
