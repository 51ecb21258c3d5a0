// Python's hold on a group, through which it starts operations. All of it needs the GIL.
#pragma once

#include <numeric>

#include "bindings/call_site.hpp"
#include "bindings/handle.hpp"

namespace rondel {

using Name = std::optional<nb::str>;
using Numbers = std::vector<std::uint64_t>;

inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

inline std::string text_of(nb::handle text) {
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) throw nb::python_error();
  return std::string(data, size);
}

// Gives a call its name, and its label if the name is a `Label` of _collectives/labels.py.
inline void set_name(Call& call, const Name& name) {
  if (!name) return;
  call.name = text_of(*name);
  if (PyUnicode_CheckExact(name->ptr())) return;
  static const nb::handle attribute = interned("_label_fields").release();
  const nb::object fields = nb::getattr(*name, attribute, nb::none());
  if (fields.is_none()) return;  // a user's subclass of str
  const auto number = [&](int index) { return nb::cast<std::int64_t>(fields[index]); };
  call.label = std::make_shared<Label>(
      Label{text_of(fields[0]), number(1), number(2), number(3), text_of(fields[4])});
}

struct GroupRef {
  static void begin(Operation& operation, const Stream* stream) {
    operation.call.site = call_site();
    if (!stream) return;
    operation.call.on_gpu = true;
    operation.call.is_captured = stream->graph != nullptr;
    operation.access = stream->access;
    operation.graph = stream->graph;
    operation.input_ready = stream->access->gpu.mark(stream->stream);
  }

  Subject subject_of(const Operation& operation, const Name& name = {}) const {
    const Call& call = operation.call;
    Subject subject{name_of(call.spec.kind), call.bytes(), name ? nb::object(*name) : nb::object()};
    const bool is_root = call.spec.root == group->topology().rank();
    if (call.spec.kind == Kind::Transfer) subject.kind = is_root ? "send" : "recv";
    if (call.spec.kind == Kind::Scatter && !is_root) subject.bytes = operation.output.bytes();
    return subject;
  }

  Handle submit(std::shared_ptr<Operation> operation, const Name& name, nb::object owners,
                bool wait, const Stream* stream, double limit = INFINITY) const {
    Subject subject = subject_of(*operation, name);
    const ProfilerEvent event(ProfilerEvent::kCall, subject);
    begin(*operation, stream);
    // NCCL pairs kernels in the order of their launches, and the hosts cannot see replays. So
    // beside a graph, a call begins only once the earlier replays are over, which shows that every
    // rank has made them. It returns only once it is queued, so that no later replay overtakes it.
    const bool is_captured = stream && stream->graph;
    const bool is_beside_graph =
        stream && !is_captured && stream->access->watch.has_graph(group->id());
    if (is_beside_graph) wait_for_gpu(stream->access->gpu, operation->input_ready);
    // A capture may end at any moment, as by an exception, and must not leave work behind then.
    const bool is_queued_at_once = is_captured || is_beside_graph;
    Handle handle(engine, operation, std::move(owners), std::move(subject));
    engine->submit(group, std::move(operation), wait || is_queued_at_once);
    if (wait) {
      handle.wait(stream, limit);
    } else if (is_queued_at_once) {
      handle.wait_until_done();
    }
    return handle;
  }

  // An alltoall, a gather and a scatter have `splits`. `room` is the output's rows, where the size
  // of the result is not known yet.
  Handle start(const CollectiveSpec& spec, const Name& name, Numbers shape, Address input,
               Address output, nb::object owners, bool wait, const Stream* stream,
               std::optional<Numbers> splits, std::optional<std::uint64_t> room) const {
    auto operation = describe(spec, std::move(shape), input, output);
    set_name(operation->call, name);
    if (room) operation->output = Buffer(at(output), *room * operation->call.row_bytes());
    if (splits) operation->splits = std::move(*splits);
    const Numbers& rows = operation->splits;
    if ((spec.kind == Kind::Alltoall || spec.kind == Kind::Gather || spec.kind == Kind::Scatter) &&
        (std::ssize(rows) != group->topology().size() ||
         std::reduce(rows.begin(), rows.end()) != operation->call.shape.at(0))) {
      throw nb::value_error("the splits are not those of this tensor and process set");
    }
    return submit(std::move(operation), name, std::move(owners), wait, stream);
  }

  Handle leave(std::string how, int exit_status) const {
    auto operation = describe(CollectiveSpec::make(Kind::Leave, {}), {0}, 0, 0);
    operation->call.site = std::make_shared<std::string>(std::move(how));
    operation->call.exit_status = exit_status;
    Handle handle(engine, operation, nb::none());
    engine->submit(group, std::move(operation), false);
    return handle;
  }

  std::shared_ptr<Operation> describe(const CollectiveSpec& spec, Numbers shape, Address input,
                                      Address output) const {
    auto operation = std::make_shared<Operation>();
    Call& call = operation->call;
    call.spec = spec;
    call.shape = std::move(shape);
    operation->input = Buffer(at(input), call.bytes());
    operation->output = Buffer(at(output), output_bytes(call));
    return operation;
  }

  Handle start_many(const CollectiveSpec& spec, const Name& name, const Shared<Manifest>& manifest,
                    const std::vector<Address>& addresses, nb::object owners, std::int64_t step,
                    nb::bytes flags, const Stream* stream, Numbers shares,
                    const std::vector<Address>& results) const {
    const Numbers& bytes = manifest.pointer->bytes;
    if (addresses.size() != bytes.size() || (!results.empty() && results.size() != bytes.size()))
      throw nb::value_error("the manifest lists other tensors");
    auto operation = std::make_shared<Operation>();
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      operation->input.append({at(addresses[i]), bytes[i]});
      operation->output.append(
          {at(results.empty() || !results[i] ? addresses[i] : results[i]), bytes[i]});
    }
    if ((spec.kind == Kind::Allgather || spec.kind == Kind::ReduceScatter) &&
        (std::ssize(shares) != group->topology().size() ||
         std::reduce(shares.begin(), shares.end()) != operation->input.bytes())) {
      throw nb::value_error("the shares are not those of these tensors and this process set");
    }
    operation->splits = std::move(shares);
    operation->flags.resize((flags.size() + 7) / 8);
    std::copy_n(flags.c_str(), flags.size(), reinterpret_cast<char*>(operation->flags.data()));
    Call& call = operation->call;
    call.spec = spec;
    set_name(call, name);
    call.shape = {operation->input.bytes() / spec.item_bytes};
    call.manifest = manifest.pointer;
    call.step = step;
    call.flag_words = operation->flags.size();
    return submit(std::move(operation), name, std::move(owners), false, stream);
  }

  std::uint64_t output_bytes(const Call& call) const {
    const std::uint64_t ranks = group->topology().size(), rank = group->topology().rank();
    switch (call.spec.kind) {
      case Kind::Allgather:
        return ranks * call.bytes();
      case Kind::ReduceScatter:
        return (call.shape.at(0) / ranks + (rank < call.shape[0] % ranks)) * call.row_bytes();
      case Kind::Reduce:
        return int(rank) == call.spec.root ? call.bytes() : 0;
      default:
        return call.bytes();
    }
  }

  std::shared_ptr<Engine> engine;  // first, so that it outlives the group
  std::shared_ptr<Group> group;
};

// Each sender is its pair, and the spec and name that a receive from it would have.
using Senders = std::vector<std::tuple<GroupRef, CollectiveSpec, std::string>>;

inline Handle receive_from_any(const Senders& senders, nb::str name, Numbers shape, Address address,
                               nb::object owners, const Stream* stream) {
  const auto& [first, spec, _] = senders.at(0);
  const auto receive = first.describe(spec, std::move(shape), address, address);
  receive->call.name = text_of(name);
  Subject subject{"recv", receive->call.bytes(), name};
  const ProfilerEvent event(ProfilerEvent::kCall, subject);
  GroupRef::begin(*receive, stream);
  Engine::Inbox probes;
  for (const auto& [pair, own_spec, own_name] : senders) {
    if (stream && (stream->graph || stream->access->watch.has_graph(pair.group->id())))
      throw nb::value_error("a receive from any rank cannot run in a CUDA graph, or beside one");
    Call& call = probes.emplace_back(pair.group, std::make_shared<Operation>()).second->call;
    call = receive->call;
    call.spec = own_spec;
    call.name = own_name;
    call.is_probe = true;
  }
  Handle handle(first.engine, receive, std::move(owners), std::move(subject));
  first.engine->submit_any(receive, std::move(probes));
  return handle;
}

}  // namespace rondel
