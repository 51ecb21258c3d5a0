#include "engine/wire.hpp"

#include "algorithms/algorithms.hpp"

namespace rondel {

void Writer::operator()(const Call& call) {
  Writer& put = *this;
  put(call.spec);
  put(call.name.has_value());
  if (call.name) put(*call.name);
  put(call.number);
  put(call.exit_status);
  put(call.shape);
  put(call.manifest != nullptr);
  if (call.manifest) {
    put(call.manifest->entries);
    put(call.manifest->bytes);
  }
  put(call.step);
  put(call.flag_words);
  put(call.on_gpu);
  put(call.is_captured);
  put(call.is_probe);
  put(call.site ? *call.site : std::string());
  put(call.label != nullptr);
  if (call.label) {
    put(call.label->role);
    for (const auto number : {call.label->optimizer, call.label->bucket, call.label->part})
      put(number);
    put(call.label->remedy);
  }
}

Call Reader::call() {
  using Numbers = std::vector<std::uint64_t>;
  Call call;
  const CollectiveSpec& spec = call.spec = get<CollectiveSpec>();
  const auto is_bool = [](const bool& flag) {
    return reinterpret_cast<const unsigned char&>(flag) <= 1;
  };
  require(unsigned(spec.kind) <= unsigned(Kind::Leave) &&
          unsigned(spec.reduction) <= unsigned(Reduction::Xor) &&
          spec.algorithm >= CollectiveSpec::kVendor && spec.algorithm < std::ssize(allreduces()) &&
          std::end(spec.dtype)[-1] == 0 && is_bool(spec.despite_join) &&
          is_bool(spec.gives_zeros) && is_bool(spec.divides) && is_bool(spec.equal_rows) &&
          is_bool(spec.in_order));
  if (get<bool>()) call.name = get<std::string>();
  call.number = get<std::uint64_t>();
  call.exit_status = get<int>();
  call.shape = get<Numbers>();
  if (get<bool>()) {
    auto names = get<std::vector<std::string>>();
    call.manifest = std::make_shared<Manifest>(std::move(names), get<Numbers>());
  }
  call.step = get<std::int64_t>();
  call.flag_words = get<std::uint64_t>();
  call.on_gpu = get<bool>();
  call.is_captured = get<bool>();
  call.is_probe = get<bool>();
  require(call.name || !call.is_probe);
  call.site = std::make_shared<std::string>(get<std::string>());
  if (get<bool>()) {  // Braces evaluate their items in order.
    call.label =
        std::make_shared<Label>(Label{get<std::string>(), get<std::int64_t>(), get<std::int64_t>(),
                                      get<std::int64_t>(), get<std::string>()});
  }
  require(!call.shape.empty() || !call.rows_may_differ());
  return call;
}

}  // namespace rondel
