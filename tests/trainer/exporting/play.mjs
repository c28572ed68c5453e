// play.py with onnxruntime-web: `node play.mjs FOLDER PLAN...`, where FOLDER holds its node_modules.

import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const [folder, ...plans] = process.argv.slice(2);
const ort = createRequire(`${folder}/`)("onnxruntime-web");
ort.env.wasm.numThreads = 1;

const ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int8: Int8Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  float16: globalThis.Float16Array ?? Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
};

const mapValues = (object, change) => Object.fromEntries(Object.entries(object).map(([k, v]) => [k, change(v, k)]));
const decoded = ({ type, dims, data }) =>
  new ort.Tensor(type, new ARRAYS[type](Uint8Array.from(Buffer.from(data, "base64")).buffer), dims);
const encoded = ({ type, dims, data }) => {
  return { type, dims, data: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64") };
};

for (const planFile of plans) {
  const plan = JSON.parse(readFileSync(planFile));
  const session = await ort.InferenceSession.create(plan.file);
  const runs = [];
  for (const steps of plan.runs) {
    let state = mapValues(plan.zeros, decoded);
    runs.push([]);
    for (const step of steps) {
      const outputs = await session.run({ ...mapValues({ ...plan.empty, ...step }, decoded), ...state });
      state = mapValues(state, (_, name) => outputs[`next_${name}`]);
      const actions = Object.entries(outputs).filter(([name]) => name.startsWith("action"));
      runs.at(-1).push(mapValues(Object.fromEntries(actions), encoded));
    }
  }
  writeFileSync(`${planFile}.out`, JSON.stringify(runs));
  await session.release();
}
