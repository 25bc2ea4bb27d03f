# Fails a pull request whose model is more than 5% slower than the one on the base branch.
# Copy to .github/workflows/latency.yml and set MODEL. Both files are timed on the same runner, so its speed cancels.
# A model that the base branch does not have yet is only measured.
name: Latency

on:
  pull_request:
    paths: ["models/**"]

permissions:
  contents: read

env:
  MODEL: models/model.int8.onnx

jobs:
  latency:
    runs-on: ubuntu-24.04 # ubuntu-24.04-arm for an arm64 file
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - uses: actions/checkout@v7
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
          cache: pip
      - name: Install slimc and the onnxruntime that you deploy
        run: pip install -r requirements.txt
      - name: Compare with the base branch
        run: |
          set --
          if [ -e "base/$MODEL" ]; then
            set -- --against "base/$MODEL" --max-regression 5
          fi
          slimc bench "$MODEL" "$@" --json latency.json --junit latency.xml --markdown "$RUNNER_TEMP/latency.md"
      - name: Show the result
        if: ${{ !cancelled() }}
        run: |
          if [ -e "$RUNNER_TEMP/latency.md" ]; then
            cat "$RUNNER_TEMP/latency.md" >> "$GITHUB_STEP_SUMMARY"
          fi
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: latency
          path: |
            latency.json
            latency.xml
