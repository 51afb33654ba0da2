"""The services' messages and methods, under the numbers of the protocol and of Triton."""

from tenserve.wire import model_config
from tenserve.wire.protobuf import POOL, add_service, describe_file

HEALTH_PACKAGE = "grpc.health.v1"
RAW_INPUT_CONTENTS, RAW_OUTPUT_CONTENTS, INFER_RESPONSE = 7, 6, 2
"""The numbers of the fields that hold tensors, which are split off and joined on by hand."""

_ADDRESS = "1 string name; 2 string version"
_CONTROL = """
    1 string repository_name; 2 string model_name;
    3 map<string, ModelRepositoryParameter> parameters"""
_INFER = """
    1 string model_name; 2 string model_version; 3 string id;
    4 map<string, InferParameter> parameters;"""

_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "1 bool live",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "1 bool ready",
    "ModelReadyRequest": _ADDRESS,
    "ModelReadyResponse": "1 bool ready",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": "1 string name; 2 string version; 3 string[] extensions",
    "ModelMetadataRequest": _ADDRESS,
    "ModelMetadataResponse": """
        1 string name; 2 string[] versions; 3 string platform;
        4 TensorMetadata[] inputs; 5 TensorMetadata[] outputs""",
    "TensorMetadata": "1 string name; 2 string datatype; 3 int64[] shape",
    "ModelInferRequest": f"""{_INFER}
        5 InferTensor[] inputs; 6 InferRequestedOutputTensor[] outputs;
        7 bytes[] raw_input_contents""",
    "ModelInferResponse": f"{_INFER} 5 InferTensor[] outputs; 6 bytes[] raw_output_contents",
    "ModelStreamInferResponse": "1 string error_message; 2 ModelInferResponse infer_response",
    "InferTensor": """
        1 string name; 2 string datatype; 3 int64[] shape;
        4 map<string, InferParameter> parameters; 5 InferTensorContents contents""",
    "InferRequestedOutputTensor": "1 string name; 2 map<string, InferParameter> parameters",
    "InferTensorContents": """
        1 bool[] bool_contents; 2 int32[] int_contents; 3 int64[] int64_contents;
        4 uint32[] uint_contents; 5 uint64[] uint64_contents; 6 float[] fp32_contents;
        7 double[] fp64_contents; 8 bytes[] bytes_contents""",
    "InferParameter": """oneof parameter_choice:
        1 bool bool_param; 2 int64 int64_param; 3 string string_param; 4 double double_param;
        5 uint64 uint64_param""",
    "ModelConfigRequest": _ADDRESS,
    "ModelConfigResponse": "1 ModelConfig config",
    "ModelStatisticsRequest": _ADDRESS,
    "ModelStatisticsResponse": "1 ModelStatistics[] model_stats",
    "ModelStatistics": """
        1 string name; 2 string version; 3 uint64 last_inference; 4 uint64 inference_count;
        5 uint64 execution_count; 6 InferStatistics inference_stats;
        7 InferBatchStatistics[] batch_stats""",
    "InferStatistics": """
        1 StatisticDuration success; 2 StatisticDuration fail; 3 StatisticDuration queue;
        4 StatisticDuration compute_input; 5 StatisticDuration compute_infer;
        6 StatisticDuration compute_output; 7 StatisticDuration cache_hit;
        8 StatisticDuration cache_miss""",
    "InferBatchStatistics": """
        1 uint64 batch_size; 2 StatisticDuration compute_input;
        3 StatisticDuration compute_infer; 4 StatisticDuration compute_output""",
    "StatisticDuration": "1 uint64 count; 2 uint64 ns",
    "RepositoryIndexRequest": "1 string repository_name; 2 bool ready",
    "RepositoryIndexResponse": "1 ModelIndex[] models",
    "ModelIndex": "1 string name; 2 string version; 3 string state; 4 string reason",
    "RepositoryModelLoadRequest": _CONTROL,
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": _CONTROL,
    "RepositoryModelUnloadResponse": "",
    "ModelRepositoryParameter": """oneof parameter_choice:
        1 bool bool_param; 2 int64 int64_param; 3 string string_param; 4 bytes bytes_param""",
}
_UNARY = [name.removesuffix("Request") for name in _MESSAGES if name.endswith("Request")]
_METHODS = [
    *(f"{name}({name}Request) {name}Response" for name in _UNARY),
    "ModelStreamInfer(stream ModelInferRequest) stream ModelStreamInferResponse",
]

_inference = describe_file("grpc_service.proto", _MESSAGES, {})
_inference.dependency.append(model_config.FILE)
add_service(_inference, "GRPCInferenceService", _METHODS)
POOL.Add(_inference)

_health = describe_file(
    "grpc/health/v1/health.proto",
    {"HealthCheckRequest": "1 string service", "HealthCheckResponse": "1 ServingStatus status"},
    {"ServingStatus": ["UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN"]},
    package=HEALTH_PACKAGE,
)
add_service(
    _health,
    "Health",
    [
        "Check(HealthCheckRequest) HealthCheckResponse",
        "Watch(HealthCheckRequest) stream HealthCheckResponse",
    ],
)
POOL.Add(_health)

INFERENCE = POOL.FindServiceByName("inference.GRPCInferenceService")
HEALTH = POOL.FindServiceByName(f"{HEALTH_PACKAGE}.Health")
