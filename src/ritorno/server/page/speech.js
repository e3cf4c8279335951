// Transcribes a file or the microphone, if the chosen model is one for speech.

import { showFailure, showQuestion, showReply } from "./messages.js";
import { BROKEN, Failure, byId, chunks, failureOf, request } from "./server.js";

const SAMPLE_RATE = 16000;

let running = null;
let recorder = null;

// Browsers record WebM or M4A, which a server reads only if it has PyAV.
async function asWav(recording) {
  const context = new OfflineAudioContext(1, 1, SAMPLE_RATE);
  const samples = (await context.decodeAudioData(await recording.arrayBuffer())).getChannelData(0);
  const words = (...values) => new Uint32Array(values);
  const oneChannelOfFloats = words(16, 3 | (1 << 16), SAMPLE_RATE, 4 * SAMPLE_RATE, 4 | (32 << 16));
  const size = samples.byteLength;
  const parts = ["RIFF", words(36 + size), "WAVEfmt ", oneChannelOfFloats, "data", words(size), samples];
  return new File(parts, "A recording");
}

function setRunning(controller) {
  running = controller;
  byId("choose").disabled = byId("record").disabled = Boolean(controller);
  byId("cancel").disabled = !controller;
}

function fail(problem, retry) {
  byId("retry").onclick = () => running || retry();
  showFailure(problem);
}

async function transcribe(file) {
  setRunning(new AbortController());
  showFailure(null);
  const [{ signal }, body] = [running, new FormData()];
  for (const field of Object.entries({ model: byId("model").value, stream: true, file })) body.append(...field);
  const [question, reply] = [showQuestion(file.name, []), showReply()];
  try {
    let isDone = false;
    for await (const event of chunks(await request("v1/audio/transcriptions", { method: "POST", body, signal }))) {
      if (event.error) throw failureOf(event.error, 500);
      reply.add({ content: event.delta });
      isDone = event.type === "transcript.text.done";
    }
    if (!isDone) throw new Failure(BROKEN);
    reply.end(reply.text() ? null : "No speech was heard.");
  } catch (problem) {
    if (reply.text() || signal.aborted) reply.end(signal.aborted ? "Stopped." : "Cut off.");
    else for (const node of [question, reply.node]) node.remove();
    if (!signal.aborted) fail(problem instanceof Failure ? problem : new Failure(BROKEN), () => transcribe(file));
  } finally {
    setRunning(null);
  }
}

function setRecorder(given) {
  for (const track of recorder?.stream.getTracks() ?? []) track.stop();
  recorder = given;
  byId("record").textContent = given ? "Finish recording" : "Record";
  byId("choose").disabled = byId("model").disabled = Boolean(given);
}

async function record() {
  if (recorder) return recorder.stop();
  showFailure(null);
  byId("record").disabled = true; // A second click would open the microphone twice.
  try {
    setRecorder(new MediaRecorder(await navigator.mediaDevices.getUserMedia({ audio: true })));
    recorder.ondataavailable = ({ data }) => {
      setRecorder(null);
      asWav(data).then(transcribe, () => fail(new Failure("Nothing was recorded."), record));
    };
    recorder.start();
  } catch (problem) {
    const cause = isSecureContext ? problem.message : "Browsers allow it only over HTTPS, or on localhost.";
    fail(new Failure("The microphone cannot be used.", cause), record);
  } finally {
    byId("record").disabled = false;
  }
}

byId("model").addEventListener("input", () => {
  const transcribes = byId("model").selectedOptions[0]?.dataset.task === "transcribe";
  [byId("composer").hidden, byId("speech").hidden] = [transcribes, !transcribes];
});

byId("audio").onchange = (event) => {
  const [file] = event.target.files;
  event.target.value = "";
  if (file) transcribe(file);
};

byId("choose").onclick = () => byId("audio").click();
byId("record").onclick = record;
byId("cancel").onclick = () => running?.abort();
