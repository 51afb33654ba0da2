"""The fields of Triton's model configuration that mean something here, under Triton's numbers."""

from tenserve.wire.protobuf import POOL, describe_file, message_class

FILE = "model_config.proto"

_MESSAGES = {
    "ModelConfig": """
        1 string name; 2 string platform; 17 string backend; 8 string default_model_filename;
        3 ModelVersionPolicy version_policy; 4 int32 max_batch_size;
        5 ModelInput[] input; 6 ModelOutput[] output; 16 ModelWarmup[] model_warmup;
        11 ModelDynamicBatching dynamic_batching; 13 ModelSequenceBatching sequence_batching;
        15 ModelEnsembling ensemble_scheduling""",
    "ModelInput": """
        1 string name; 2 DataType data_type; 4 int64[] dims; 5 ModelTensorReshape reshape;
        8 bool optional""",
    "ModelOutput": """
        1 string name; 2 DataType data_type; 3 int64[] dims; 5 ModelTensorReshape reshape;
        4 string label_filename""",
    "ModelTensorReshape": "1 int64[] shape",
    "ModelVersionPolicy": "1 LatestVersions latest; 2 AllVersions all; 3 SpecificVersions specific",
    "LatestVersions": "1 uint32 num_versions",
    "AllVersions": "",
    "SpecificVersions": "1 int64[] versions",
    "ModelDynamicBatching": """
        2 uint64 max_queue_delay_microseconds; 6 ModelQueuePolicy default_queue_policy""",
    "ModelQueuePolicy": """
        1 TimeoutAction timeout_action; 2 uint64 default_timeout_microseconds;
        4 uint32 max_queue_size""",
    "ModelSequenceBatching": """
        1 uint64 max_sequence_idle_microseconds; 2 ControlInput[] control_input;
        3 StrategyDirect direct; 4 StrategyOldest oldest; 5 SequenceState[] state""",
    "StrategyDirect": "1 uint64 max_queue_delay_microseconds",
    "StrategyOldest": "3 uint64 max_queue_delay_microseconds",
    "ControlInput": "1 string name; 2 Control[] control",
    "Control": """
        1 ControlKind kind; 2 int32[] int32_false_true; 3 float[] fp32_false_true;
        5 bool[] bool_false_true; 4 DataType data_type""",
    "SequenceState": """
        1 string input_name; 2 string output_name; 3 DataType data_type; 4 int64[] dims;
        5 InitialState[] initial_state""",
    "InitialState": """
        1 DataType data_type; 2 int64[] dims; 3 bool zero_data; 4 string data_file;
        5 string name""",
    "ModelEnsembling": "1 EnsembleStep[] step",
    "EnsembleStep": """
        1 string model_name; 2 int64 model_version;
        3 map<string, string> input_map; 4 map<string, string> output_map""",
    "ModelWarmup": "1 string name; 2 uint32 batch_size; 3 map<string, WarmupInput> inputs",
    "WarmupInput": """
        1 DataType data_type; 2 int64[] dims; 3 bool zero_data; 4 bool random_data;
        5 string input_data_file""",
}
_DATA_TYPES = (
    "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
)
ENUMS = {
    "DataType": [f"TYPE_{name}" for name in _DATA_TYPES.split()],
    "TimeoutAction": ["REJECT", "DELAY"],
    "ControlKind": [f"CONTROL_SEQUENCE_{kind}" for kind in ("START", "READY", "END", "CORRID")],
}

# proto2 is the same on the wire, but tells 0 from an absent field.
POOL.Add(describe_file(FILE, _MESSAGES, ENUMS, syntax="proto2"))
ModelConfigMessage = message_class("ModelConfig")
