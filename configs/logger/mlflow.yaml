# It needs the extra `mlflow`.
mlflow:
  _target_: ldata.runner.trackers.MLFlowLogger
  tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
  experiment_name: ${oc.env:MLFLOW_EXPERIMENT_NAME,ldata}
  run_name: ${output_dir}
