# Runs a CUDA compile command, and keeps its diagnostics beside the object as OBJECT.ptxas. They come from
# stderr, which ccache replays. Everything but ptxas's routine figures is shown as usual.
for word; do
  if [ "${previous-}" = -o ]; then report=$word.ptxas; fi
  previous=$word
done
"$@" 2>"$report"
status=$?
grep -Ev '^ptxas info +: ([0-9]+ bytes gmem|Compiling entry|Function properties|Used [0-9]|Compile time)|bytes stack frame' \
  "$report" >&2
exit $status
