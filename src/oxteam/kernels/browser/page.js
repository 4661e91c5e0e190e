"use strict";
// Runs the shaders that it is sent, as gpu/process.py does. The bindings and the status words are in gpu/device.py.

const CACHE_BYTES = 256e6, PIPELINES_KEPT = 64, RETRY_MS = 2000, STATUS_BYTES = 32;
const blocks = new Map(), pipelines = new Map(); // by hash and by text; the oldest first
const totals = { tiles: 0, cells: 0, received: 0 };
let buffers = new Map(); // of the last request, by their blocks' hashes
let device;

const show = (id, text) => { document.getElementById(id).textContent = text; };

function setState(word, style, note = "") {
  show("state", word);
  show("note", note);
  document.getElementById("state").className = style;
}

function howToTurnOnWebGpu() {
  const agent = navigator.userAgent;
  if (/Firefox\//.test(agent)) return "Update it, or open about:config and set dom.webgpu.enabled to true.";
  if (/Chrome\//.test(agent)) {
    return "Update it, or open chrome://flags, enable Unsafe WebGPU Support (on Linux, Vulkan too), and restart it.";
  }
  return "Update it, or turn on WebGPU in Safari's settings, under Advanced, Feature Flags.";
}

async function whyNotConnected() {
  const status = await fetch("page.css", { signal: AbortSignal.timeout(5000) }).then((answer) => answer.status, () => 0);
  if (status === 403) return "This link has changed, as a machine was revoked. Ask for the one that the leader has printed since.";
  if (!status) return "The leader does not answer. Trying again.";
  return "The leader answers, but no WebSocket could be opened; trying again. It may have all the browsers that it takes. "
    + "An iPhone or iPad needs the leader to have a certificate that it trusts: accepting a warning is not enough there.";
}

async function openGpu() {
  if (!navigator.gpu) throw new Error(`It has no WebGPU. ${howToTurnOnWebGpu()}`);
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error(`It offers no GPU. Turn on hardware acceleration in its settings. ${howToTurnOnWebGpu()}`);
  const { maxBufferSize, maxStorageBufferBindingSize, maxStorageBuffersPerShaderStage } = adapter.limits;
  device = await adapter.requestDevice({
    requiredLimits: { maxBufferSize, maxStorageBufferBindingSize, maxStorageBuffersPerShaderStage },
  });
  show("gpu", [adapter.info?.vendor, adapter.info?.architecture].filter(Boolean).join(" ") || "unnamed");
  buffers = new Map();
  pipelines.clear();
  return {
    buffer_bytes: Math.min(maxBufferSize, maxStorageBufferBindingSize) - 16,
    storage_buffers: maxStorageBuffersPerShaderStage,
  };
}

async function pipelineOf(request) {
  if (!pipelines.has(request.shader)) {
    const kinds = ["uniform", "storage", "storage", ...request.arrays.map(() => "read-only-storage")];
    const layout = device.createBindGroupLayout({
      entries: kinds.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } })),
    });
    const module = device.createShaderModule({ code: request.shader });
    const problem = (await module.getCompilationInfo()).messages.find((message) => message.type === "error");
    if (problem) throw new Error(problem.message);
    const pipeline = await device.createComputePipelineAsync({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }), compute: { module, entryPoint: "main" },
    });
    if (pipelines.size >= PIPELINES_KEPT) pipelines.delete(pipelines.keys().next().value);
    pipelines.set(request.shader, { pipeline, layout });
  }
  return pipelines.get(request.shader);
}

function bufferFrom(parts, usage) {
  const size = parts.reduce((sum, part) => sum + part.byteLength, 0);
  const buffer = device.createBuffer({ size: 16 * Math.floor(size / 16 + 1), usage, mappedAtCreation: true });
  const bytes = new Uint8Array(buffer.getMappedRange());
  parts.reduce((at, part) => (bytes.set(new Uint8Array(part), at), at + part.byteLength), 0);
  buffer.unmap();
  return buffer;
}

function arraysOf(request) {
  const wanted = new Map();
  for (const digests of request.arrays) {
    const key = digests.join();
    wanted.set(key, wanted.get(key) ?? buffers.get(key) ?? bufferFrom(digests.map((d) => blocks.get(d)), GPUBufferUsage.STORAGE));
  }
  for (const [key, buffer] of buffers) if (!wanted.has(key)) buffer.destroy();
  buffers = wanted;
  let cachedBytes = [...blocks.values()].reduce((sum, block) => sum + block.byteLength, 0);
  for (const [digest, block] of blocks) if (cachedBytes > CACHE_BYTES && blocks.delete(digest)) cachedBytes -= block.byteLength;
  return request.arrays.map((digests) => buffers.get(digests.join()));
}

async function read(source, size) {
  const copy = device.createBuffer({ size, usage: GPUBufferUsage.COPY_DST | GPUBufferUsage.MAP_READ });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(source, 0, copy, 0, size);
  device.queue.submit([encoder.finish()]);
  await copy.mapAsync(GPUMapMode.READ);
  const content = copy.getMappedRange().slice(0);
  copy.destroy();
  return content;
}

async function compute(request, isStopped) {
  const arrays = arraysOf(request), { pipeline, layout } = await pipelineOf(request), usage = GPUBufferUsage;
  const scratch = [
    bufferFrom([new Uint32Array(request.words).buffer], usage.UNIFORM),
    device.createBuffer({ size: Math.max(request.out_bytes, 64), usage: usage.STORAGE | usage.COPY_SRC | usage.COPY_DST }),
    device.createBuffer({ size: Math.max(request.state_bytes, 4), usage: usage.STORAGE }),
  ];
  const entries = [...scratch, ...arrays].map((buffer, binding) => ({ binding, resource: { buffer } }));
  const group = device.createBindGroup({ layout, entries }), out = scratch[1];
  try {
    for (let round = 1; ; round++) {
      const encoder = device.createCommandEncoder();
      encoder.clearBuffer(out, 0, 4);
      const pass = encoder.beginComputePass();
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(request.groups);
      pass.end();
      device.queue.submit([encoder.finish()]);
      const [paused, faults] = request.state_bytes ? new Uint32Array(await read(out, STATUS_BYTES)) : [];
      if (faults || !paused || round === request.max_rounds || isStopped()) return await read(out, request.out_bytes);
    }
  } finally {
    for (const buffer of scratch) buffer.destroy();
  }
}

async function handleRequest(socket, request, pieces, isStopped) {
  const answer = (fields) => socket.send(JSON.stringify({ ticket: request.ticket, ...fields }));
  request.sent.forEach((digest, at) => blocks.set(digest, pieces[at]));
  const lacking = request.arrays.flatMap((digests) => buffers.has(digests.join()) ? [] : digests.filter((d) => !blocks.has(d)));
  if (lacking.length) return answer({ lacking });
  setState("working", "busy");
  const filters = ["validation", "out-of-memory", "internal"];
  filters.forEach((filter) => device.pushErrorScope(filter));
  const result = await compute(request, isStopped).catch((error) => error);
  const errors = await Promise.all(filters.map(() => device.popErrorScope().catch((error) => error)));
  const problem = result instanceof ArrayBuffer ? errors.find(Boolean) : result;
  if (problem) {
    buffers = new Map();
    setState("waiting", "live", `The last tile failed, and another worker takes it: ${problem.message}`);
    return answer({ error: problem.message });
  }
  const reply = new Uint8Array(4 + result.byteLength);
  new DataView(reply.buffer).setUint32(0, request.ticket, true);
  reply.set(new Uint8Array(result), 4);
  socket.send(reply);
  if (request.title && !new Uint32Array(result)[0]) {
    show("kernel", request.title);
    show("tiles", (totals.tiles += 1).toLocaleString("en"));
    show("cells", (totals.cells += request.words[0]).toLocaleString("en"));
  }
  setState("waiting", "live");
}

function serve(limits) {
  const socket = new WebSocket(new URL("work", location.href).href.replace(/^http/, "ws")), stopped = new Set();
  let pieces = [], queue = Promise.resolve();
  socket.binaryType = "arraybuffer";
  socket.onopen = () => socket.send(JSON.stringify({ limits }));
  socket.onmessage = ({ data }) => {
    if (typeof data !== "string") {
      pieces.push(data);
      return show("received", `${((totals.received += data.byteLength) / 1e6).toFixed(1)} MB`);
    }
    const message = JSON.parse(data), sent = pieces;
    pieces = [];
    const isStopped = () => stopped.delete(message.ticket) || socket.readyState !== WebSocket.OPEN;
    if ("shader" in message) queue = queue.then(() => handleRequest(socket, message, sent, isStopped));
    else if ("stop" in message) stopped.add(message.stop);
    else if ("note" in message) setState("waiting", "live", message.note);
    else { show("name", `oxteam: ${message.name}`); setState("waiting", "live"); }
  };
  device.lost.then(() => socket.close());
  return new Promise((resolve) => { socket.onclose = () => queue.then(resolve); });
}

async function main() {
  const stayAwake = () => navigator.wakeLock?.request("screen").catch(() => {});
  document.addEventListener("visibilitychange", stayAwake);
  stayAwake();
  for (;;) {
    try {
      await serve(await openGpu());
    } catch (error) {
      return setState("cannot help", "failed", `This browser cannot help. ${error.message}`);
    }
    device.destroy();
    setState("not connected", "lost", await whyNotConnected());
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

main();
