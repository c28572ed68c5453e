#!/bin/sh
# Calls the two policies that `actserve demo --models models` trains, once `actserve serve` runs.
set -e
SERVER=${1:-localhost:50051}

grpcurl -plaintext -d '{"policy": "cliffwalking-sarsa", "observation": {"discrete": 36}}' \
  "$SERVER" actserve.v1.PolicyService/PredictAction

grpcurl -plaintext -d '{"policy": "cartpole-a2c", "observation": {"array": {"values": [0, 0, 0.1, 0]}}, "seed": 7}' \
  "$SERVER" actserve.v1.PolicyService/SampleAction
