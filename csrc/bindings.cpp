// The Python module ritorno.devices.cpu._native. Its caller has checked shapes and addresses.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "channel.h"
#include "thread_pool.h"

namespace nb = nanobind;

namespace ritorno {
namespace {

struct Program {
  std::vector<Launch> launches;

  int64_t scratch_bytes(int threads) const {
    int64_t most = 0;
    for (const Launch& launch : launches) {
      const auto bytes = launch.kernel->scratch_bytes;
      if (bytes) most = std::max(most, bytes(launch.arguments.data(), threads));
    }
    return most;
  }

  std::vector<Program> split() const {
    std::vector<Program> singles;
    for (const Launch& launch : launches) singles.push_back({{launch}});
    return singles;
  }
};

// A forked child has its parent's pool but none of its threads, so it can neither wake nor join
// them. It leaves that pool untouched, and starts its own if it runs anything.
class ProcessPool {
 public:
  ProcessPool(int threads, const std::vector<Cores>& nodes)
      : threads_(threads), nodes_(nodes), pool_(new ThreadPool(threads, nodes)) {}
  ProcessPool(const ProcessPool&) = delete;
  ~ProcessPool() {
    if (owner_ == getpid()) delete pool_;
  }

  int threads() const { return threads_; }

  // The caller holds the GIL, which guards the change of owner.
  ThreadPool& own() {
    if (owner_ != getpid()) {
      pool_ = new ThreadPool(threads_, nodes_);
      owner_ = getpid();
    }
    return *pool_;
  }

  void run(const std::vector<const Launch*>& launches, double* seconds = nullptr) {
    ThreadPool& pool = own();
    const nb::gil_scoped_release release;
    pool.run(launches, seconds);
  }

 private:
  const int threads_;
  const std::vector<Cores> nodes_;
  ThreadPool* pool_;
  pid_t owner_ = getpid();
};

// A tuple of the kind, the names and the members' own descriptions. devices/cpu/binding.py reads
// it.
nb::tuple description(const FieldType& type) {
  constexpr const char* kKinds[] = {"integer", "real", "address", "enum", "struct"};
  nb::list members;
  for (const FieldType* member : type.members) members.append(description(*member));
  return nb::make_tuple(kKinds[type.kind], type.names, members);
}

std::size_t word_count(const FieldType& type) {
  std::size_t words = type.kind != FieldType::kStruct;
  for (const FieldType* member : type.members) words += word_count(*member);
  return words;
}

std::vector<uint64_t> words_of(const nb::bytes& packed, const FieldType& type) {
  std::vector<uint64_t> words(word_count(type));
  if (packed.size() != words.size() * sizeof(uint64_t)) {
    throw std::invalid_argument("the arguments do not fill the fields " + std::string(type.names));
  }
  std::memcpy(words.data(), packed.data(), packed.size());
  return words;
}

Launch make_launch(const InstructionSet& set, std::string_view name, const nb::bytes& arguments) {
  for (const Kernel* kernel : set.kernels) {
    if (kernel->name == name) return {kernel, words_of(arguments, *kernel->arguments)};
  }
  throw std::invalid_argument("no kernel is named " + std::string(name));
}

int64_t size_in_bytes(const InstructionSet& set, std::string_view name,
                      const nb::bytes& arguments) {
  for (const Sizer& sizer : set.sizers) {
    if (sizer.name == name) return sizer.bytes(words_of(arguments, *sizer.arguments).data());
  }
  throw std::invalid_argument("no size is named " + std::string(name));
}

nb::dict argument_types(const InstructionSet& set) {
  nb::dict types;
  for (const Kernel* kernel : set.kernels) types[kernel->name] = description(*kernel->arguments);
  for (const Sizer& sizer : set.sizers) types[sizer.name] = description(*sizer.arguments);
  return types;
}

std::vector<const Launch*> concatenate(const std::vector<const Program*>& programs) {
  std::vector<const Launch*> launches;
  for (const Program* program : programs) {
    for (const Launch& launch : program->launches) launches.push_back(&launch);
  }
  return launches;
}

// The function gets each message's address and bytes, on whichever thread reaches the exchange.
Channel::Transport transport_of(const nb::object& function) {
  if (function.is_none()) return {};
  return [function](const Channel::Messages& messages) {
    const nb::gil_scoped_acquire acquire;
    try {
      nb::list places;
      for (const auto message : messages) {
        places.append(nb::make_tuple(reinterpret_cast<uintptr_t>(message.data()), message.size()));
      }
      return nb::cast<bool>(function(*places));
    } catch (const std::exception&) {
      return false;
    }
  };
}

}  // namespace
}  // namespace ritorno

NB_MODULE(_native, module) {
  using namespace ritorno;
  nb::set_leak_warnings(false);  // An engine may well live until the interpreter exits.

  nb::class_<Program>(module, "Program")
      .def("scratch_bytes", &Program::scratch_bytes)
      .def("split", &Program::split);

  nb::class_<InstructionSet>(module, "InstructionSet")
      .def_ro("name", &InstructionSet::name)
      .def_ro("base", &InstructionSet::base)
      .def_prop_ro("is_proven", &is_proven)
      .def_ro("multiplies_per_byte", &InstructionSet::multiplies_per_byte)
      .def_ro("packs_by_default", &InstructionSet::packs_by_default)
      .def("argument_types", &argument_types)
      .def("size_in_bytes", &size_in_bytes)
      .def("compile", [](const InstructionSet& set, const nb::list& calls) {
        Program program;
        program.launches.reserve(calls.size());
        for (const nb::handle call : calls) {
          program.launches.push_back(
              make_launch(set, nb::cast<std::string_view>(call[0]), nb::cast<nb::bytes>(call[1])));
        }
        return program;
      });

  module.def("supported_instruction_sets", &supported_instruction_sets, nb::rv_policy::reference);

  nb::class_<Channel>(module, "Channel")
      .def(
          "__init__",
          [](Channel* self, int rank, int size, int file, double seconds, nb::object transport) {
            new (self) Channel(rank, size, file, seconds, transport_of(transport));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_prop_ro("address",
                   [](const Channel& self) { return reinterpret_cast<uintptr_t>(&self); })
      .def_prop_ro("failure", [](const Channel& self) { return int(self.failure()); })
      .def("close", [](Channel& self) { self.fail(Channel::Failure::kClosed); });

  nb::class_<StageTimes>(module, "StageTimes")
      .def_ro("kernel", &StageTimes::kernel)
      .def_ro("claim_in_runs", &StageTimes::claim_in_runs)
      .def_ro("open_seconds", &StageTimes::open_seconds)
      .def_ro("tile_seconds", &StageTimes::tile_seconds);

  nb::class_<ProcessPool>(module, "ThreadPool")
      .def(nb::init<int, const std::vector<Cores>&>())
      .def_prop_ro("threads", &ProcessPool::threads)
      .def("run",
           [](ProcessPool& pool, const std::vector<const Program*>& programs) {
             pool.run(concatenate(programs));
           })
      .def("time_tiles",
           [](ProcessPool& pool, const std::vector<const Program*>& programs) {
             return pool.own().time_tiles(concatenate(programs));
           })
      .def("time", [](ProcessPool& pool, const std::vector<const Program*>& programs) {
        const auto launches = concatenate(programs);
        std::vector<double> seconds(launches.size());
        pool.run(launches, seconds.data());
        return seconds;
      });
}
