"""P4Runtime's calls."""

import contextlib
import itertools
import logging
import threading
from collections.abc import Iterator

import grpc
from finsy.proto import p4r, p4r_grpc, rpc_code, rpc_status
from grpc import ServicerContext, StatusCode

from softswitch.datapath import Datapath
from softswitch.errors import ProgramError, SwitchError
from softswitch.p4runtime.arbitration import Arbiter, Client
from softswitch.p4runtime.pipeline import Pipeline
from softswitch.p4runtime.status import RequestError, invalid, not_found, unimplemented

log = logging.getLogger(__name__)

API_VERSION = "1.4.1"
MAX_UPDATES = 10_000  # in one Write
READ_BATCH = 256  # entities in one response
MAX_EXPLAINED = 16  # failed updates that get a message, since clients cap the size of a status

SetConfig = p4r.SetForwardingPipelineConfigRequest
GetConfig = p4r.GetForwardingPipelineConfigRequest


@contextlib.contextmanager
def _reporting(context: ServicerContext) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        context.abort(error.code, str(error))
    except ProgramError as error:
        log.warning("refused a pipeline: %s", error)
        context.abort(StatusCode.INVALID_ARGUMENT, str(error))
    except SwitchError as error:
        context.abort(StatusCode.INTERNAL, str(error))


class Service(p4r_grpc.P4RuntimeServicer):
    def __init__(self, datapath: Datapath, device_id: int) -> None:
        self._datapath = datapath
        self._device_id = device_id
        self._arbiter = Arbiter(device_id)
        self._lock = threading.Lock()  # guards the pipeline and its config
        self._pipeline: Pipeline | None = None
        self._config = p4r.ForwardingPipelineConfig()

    def Capabilities(
        self, request: p4r.CapabilitiesRequest, context: ServicerContext
    ) -> p4r.CapabilitiesResponse:
        return p4r.CapabilitiesResponse(p4runtime_api_version=API_VERSION)

    def StreamChannel(
        self, request_iterator: Iterator[p4r.StreamMessageRequest], context: ServicerContext
    ) -> Iterator[p4r.StreamMessageResponse]:
        with _reporting(context):
            client = self._arbiter.join()
            threading.Thread(
                target=self._listen, args=(client, request_iterator), daemon=True
            ).start()
            while (message := client.get()) is not None:
                if isinstance(message, RequestError):
                    raise message
                yield message

    def SetForwardingPipelineConfig(
        self, request: SetConfig, context: ServicerContext
    ) -> p4r.SetForwardingPipelineConfigResponse:
        with _reporting(context):
            self._check_writer(request)
            if request.action not in (SetConfig.VERIFY, SetConfig.VERIFY_AND_COMMIT):
                raise unimplemented("pipeline actions other than VERIFY and VERIFY_AND_COMMIT")
            config = request.config
            if not config.HasField("p4info"):
                raise invalid("the config has no P4Info")
            pipeline = Pipeline(self._datapath, config.p4info, config.p4_device_config)
            if request.action == SetConfig.VERIFY_AND_COMMIT:
                with self._lock:
                    self._check_writer(request)  # compiling takes long enough to lose an election
                    pipeline.commit()
                    self._pipeline, self._config = pipeline, config
                log.info("loaded a pipeline (cookie %#x)", config.cookie.cookie)
        return p4r.SetForwardingPipelineConfigResponse()

    def GetForwardingPipelineConfig(
        self, request: GetConfig, context: ServicerContext
    ) -> p4r.GetForwardingPipelineConfigResponse:
        response = p4r.GetForwardingPipelineConfigResponse()
        with _reporting(context), self._lock:
            self._check_device(request.device_id)
            if self._pipeline is None:
                return response
            response.config.CopyFrom(self._config)
        if request.response_type in (GetConfig.COOKIE_ONLY, GetConfig.P4INFO_AND_COOKIE):
            response.config.ClearField("p4_device_config")
        if request.response_type in (GetConfig.COOKIE_ONLY, GetConfig.DEVICE_CONFIG_AND_COOKIE):
            response.config.ClearField("p4info")
        return response

    def Write(self, request: p4r.WriteRequest, context: ServicerContext) -> p4r.WriteResponse:
        failures: dict[int, RequestError] = {}
        with _reporting(context), self._lock:
            self._check_writer(request)
            pipeline = self._current()
            if request.atomicity != p4r.WriteRequest.CONTINUE_ON_ERROR:
                raise unimplemented("atomic writes")
            if len(request.updates) > MAX_UPDATES:
                raise RequestError(
                    StatusCode.RESOURCE_EXHAUSTED, f"a write holds at most {MAX_UPDATES} updates"
                )
            for index, update in enumerate(request.updates):
                try:
                    pipeline.write(update)
                except RequestError as error:
                    failures[index] = error
        if failures:
            status = _write_status(len(request.updates), failures)
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(StatusCode.UNKNOWN, status.message)
        return p4r.WriteResponse()

    def Read(
        self, request: p4r.ReadRequest, context: ServicerContext
    ) -> Iterator[p4r.ReadResponse]:
        with _reporting(context):
            self._check_device(request.device_id)
            pipeline = self._current()
            entities = itertools.chain.from_iterable(map(pipeline.read, request.entities))
            while True:
                with self._lock:
                    if pipeline is not self._pipeline:
                        raise RequestError(StatusCode.ABORTED, "the pipeline was replaced")
                    batch = list(itertools.islice(entities, READ_BATCH))
                yield p4r.ReadResponse(entities=batch)
                if len(batch) < READ_BATCH:
                    return

    def _listen(self, client: Client, requests: Iterator[p4r.StreamMessageRequest]) -> None:
        ending: RequestError | None = None
        try:
            for request in requests:
                if request.HasField("arbitration"):
                    self._check_device(request.arbitration.device_id)
                    self._arbiter.announce(client, request.arbitration)
                else:
                    raise unimplemented("stream messages other than arbitration")
        except RequestError as error:
            ending = error
        except grpc.RpcError:
            pass  # the client has gone
        finally:
            self._arbiter.leave(client)
            client.put(ending)

    def _check_device(self, device_id: int) -> None:
        if device_id != self._device_id:
            raise not_found(f"this switch is device {self._device_id}, not {device_id}")

    def _check_writer(self, request: p4r.WriteRequest | SetConfig) -> None:
        self._check_device(request.device_id)
        if request.role or request.role_id:
            raise unimplemented("roles")
        self._arbiter.require_primary(request.election_id)

    def _current(self) -> Pipeline:
        if self._pipeline is None:
            # Clients such as finsy look for these words, which are the reference server's.
            raise RequestError(
                StatusCode.FAILED_PRECONDITION, "No forwarding pipeline config set for this device"
            )
        return self._pipeline


def _write_status(count: int, failures: dict[int, RequestError]) -> rpc_status.Status:
    """A status with one p4.v1.Error for each update, in order."""
    first = next(iter(failures.values()))
    message = f"{len(failures)} of {count} updates failed, the first because {first}"
    status = rpc_status.Status(code=rpc_code.UNKNOWN, message=message)
    explained = set(itertools.islice(failures, MAX_EXPLAINED))
    for index in range(count):
        error = p4r.Error()
        if index in failures:
            error.canonical_code = failures[index].code.value[0]
            error.message = str(failures[index]) if index in explained else ""
        status.details.add().Pack(error)
    return status
