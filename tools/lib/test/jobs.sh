# shellcheck shell=bash disable=SC2154 # tools/test sets `scratch`.
# A queue of jobs, and the workers that empty it.

labels=() commands=()

# add_job LABEL CMD...
add_job() {
    labels+=("$1")
    shift
    commands+=("${*@Q}")
}

# A failure is noted, and the other jobs still run.
run_job() {
    local label=${labels[$1]} start=$SECONDS verdict=passed
    printf '\n== %s\n' "$label"
    (eval "${commands[$1]}") </dev/null || verdict=FAILED
    printf '== %s: %s in %d s\n' "$label" "$verdict" $((SECONDS - start))
    printf '%6d s  %s  %s\n' $((SECONDS - start)) "$verdict" "$label" >>"$scratch/verdicts"
}

# Takes jobs that no other worker has, and prints the output of each in one piece.
work() {
    local job
    for job in "${!commands[@]}"; do
        [[ ! -e $scratch/over ]] || return 0
        mkdir -- "$queue/$job" 2>/dev/null || continue
        say "testing ${labels[job]}"
        run_job "$job" >"$queue/$job/log" 2>&1
        flock "$queue" cat -- "$queue/$job/log"
    done
}

run_jobs_in_pairs() {
    local queue other
    queue=$(mktemp -d "$scratch/queue.XXXXXX")
    work &
    other=$!
    work
    wait "$other"
    labels=() commands=()
}

run_jobs_in_turn() {
    local job
    for job in "${!commands[@]}"; do run_job "$job"; done
    labels=() commands=()
}
