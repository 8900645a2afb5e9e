"""IN OUT [FLAGS]: `onnxopt optimize`, keeping its report without the measurements that --report adds."""

import sys

import onnxopt
from onnxopt.cli.optimize import optimize
from onnxopt.cli.output import Output

with optimize.make_context("optimize", sys.argv[1:]) as context:
    options = dict(context.params)
    Output.take_from(options)
    source, destination = options.pop("source"), options.pop("destination")
    report = onnxopt.optimize(source, destination, **options).report
    destination.with_name("report.json").write_text(report.to_json(), "utf-8")
