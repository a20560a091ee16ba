#!/bin/bash
cp /app/build-id /logs/verifier/
if [[ $(cat /app/answer) == '3 trees' && -e /tmp/entered ]]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
