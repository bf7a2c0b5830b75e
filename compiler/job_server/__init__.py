"""`neo-compile job-server`: SageMaker's five compilation operations, on our own workers."""
