name: onnxopt
description: Optimize an ONNX model, prove that its outputs are the same, and gate on its speed.
inputs:
  model:
    description: The model to optimize.
    required: true
  output:
    description: Where to write the result. Without it, the step only checks and reports.
  sample:
    description: Real inputs, one file or folder a line.
  min-speedup:
    description: Fail unless the result is this much faster, for example 1.2.
  args:
    description: More flags for `onnxopt optimize`, quoted as in a shell.
  onnxruntime-version:
    description: The release of ONNX Runtime to check and time with. The default is the newest.
outputs:
  speedup:
    description: The measured speed-up. It is empty if nothing was timed.
    value: ${{ steps.optimize.outputs.speedup }}
  reports:
    description: The folder that holds report.json, report.md and report.html, even when the gate fails.
    value: ${{ steps.optimize.outputs.reports }}
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false
    - id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        VERSION: ${{ inputs.onnxruntime-version }}
      # An environment of its own, so that the job's packages stay as they are.
      run: |
        home="$(mktemp -d "$RUNNER_TEMP/onnxopt.XXXXXX")"
        "$PYTHON" -m venv "$home"
        python="$home/bin/python"
        [ -e "$python" ] || python="$home/Scripts/python"
        "$python" -m pip install --quiet "$GITHUB_ACTION_PATH" "onnxruntime${VERSION:+==$VERSION}"
        echo "python=$python" >> "$GITHUB_OUTPUT"
    - id: optimize
      shell: bash
      # Inputs arrive through the environment, where the shell cannot take them for code.
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        INPUT_MODEL: ${{ inputs.model }}
        INPUT_OUTPUT: ${{ inputs.output }}
        INPUT_SAMPLE: ${{ inputs.sample }}
        INPUT_MIN_SPEEDUP: ${{ inputs.min-speedup }}
        INPUT_ARGS: ${{ inputs.args }}
      run: '"$PYTHON" "$GITHUB_ACTION_PATH/.ci/action.py"'
