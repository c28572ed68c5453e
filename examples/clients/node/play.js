// Plays one episode of CliffWalking on a stream, from the .proto file alone:  npm install && node play.js [HOST:PORT]
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../../proto/actserve/v1/policy.proto", import.meta.url));
const { PolicyService } = grpc.loadPackageDefinition(loadSync(proto)).actserve.v1;
const client = new PolicyService(process.argv[2] ?? "127.0.0.1:50051", grpc.credentials.createInsecure());

// The simulator: 4 rows of 12 cells. The cliff is the bottom row between the start and the goal.
const [START, GOAL, MAX_STEPS] = [36, 47, 200];
const MOVES = [[-1, 0], [0, 1], [1, 0], [0, -1]];
const clamp = (value, most) => Math.max(0, Math.min(value, most));

function step(state, action) {
  const [down, right] = MOVES[action];
  const next = 12 * clamp(Math.floor(state / 12) + down, 3) + clamp((state % 12) + right, 11);
  return next > START && next < GOAL ? [START, -100] : [next, -1];
}

// One stream per episode keeps the episode on one version of the policy.
const stream = client.StreamActions({ deadline: Date.now() + 10_000 });
const replies = stream[Symbol.asyncIterator]();
const names = [];
let [state, total] = [START, 0];
while (state !== GOAL && names.length < MAX_STEPS) {
  stream.write({ predict: { policy: "cliffwalking-sarsa", observation: { discrete: state } } });
  const { predict, error } = (await replies.next()).value;
  if (error) throw new Error(error.message);
  const [next, reward] = step(state, predict.action.discrete);
  [state, total] = [next, total + reward];
  names.push(predict.actionName);
}
stream.end();
client.close();
console.log(`return ${total} in ${names.length} steps: ${names.join(" ")}`);
