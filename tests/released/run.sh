#!/usr/bin/env bash
# The last release's tests on this tree:  run.sh PYTHON [pytest arguments]
set -euo pipefail
release=b975e4d
python=$1 && shift
cd "$(dirname "$0")/../.."
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r ./*.py configs docs harness scripts support pyproject.toml README.md LICENSE "$copy"
git archive "$release" tests | tar -x -C "$copy"
# Those tests try every overlay that they find, against formulas that know only their own.
rm -r "$copy/configs/algo"
git ls-tree --name-only "$release" configs/algo/ | tar -c -T - | tar -x -C "$copy"
cd "$copy"
# Its oracle takes a KL reward from the sampler's log-probs, which was a wrong result.
sed -i.before 's/episode.reply.logprobs\[t\] - episode.ref/episode.old_logprobs[t] - episode.ref/' tests/papers.py
# samples.jsonl has whole groups of 8, and more fields beside the released ones.
sed -i.before 's/\[sample.keys() for sample in samples\] == \(.*\) \* 12/[s.keys() \& {*REPLY_FIELDS, "step"} for s in samples] == \1 * 96/' tests/test_train.py
# Left out: one test that counts passes without that correction; one that measures kept memory, which
# is gone; and one that wants a list of gold answers refused, which is now read. Of the slow tests,
# those in test_launchers.py cannot pass: they copy the project without harness/ and support/.
"$python" -m pytest --numprocesses=2 --dist=loadfile \
    --deselect "tests/test_update.py::test_no_needless_forward_pass[algo/rloo-expected3]" \
    --deselect "tests/test_rows.py::test_unusable_rows[columns5-text was expected]" \
    --deselect "tests/test_allocator.py::test_freed_blocks_go_back_to_the_system_only_when_sharding[none-0]" "$@"
