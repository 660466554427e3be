// Recognises the word in one recording, with the file that `tvta onnx BUNDLE --out model.onnx --from events` wrote.
//
//   recognize model.onnx word.csv [X Y WIDTH HEIGHT]

#include <onnxruntime_cxx_api.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

// One row of the model's `events`. Fill these from your camera's callback, in any order.
struct Event {
    int64_t t_us, x, y, polarity;
};

// The mouth's x, y, width and height, in the sensor's pixels. With all four at 0, the model detects it.
using Region = std::array<int64_t, 4>;

struct Prediction {
    std::string word;    // empty if the recording is rejected
    std::string reason;  // for the rejection
    float probability;   // of the word
};

class Recognizer {
public:
    explicit Recognizer(const char* model_path)
        : session_(env_, model_path, create_options()), words_(read_metadata("words")), reasons_(read_metadata("reasons")) {}

    Prediction predict(std::vector<Event> events, Region roi = {}) {
        const auto cpu = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
        const int64_t events_shape[] = {static_cast<int64_t>(events.size()), 4}, roi_shape[] = {4};
        auto* table = reinterpret_cast<int64_t*>(events.data());
        const Ort::Value inputs[] = {
            Ort::Value::CreateTensor(cpu, table, 4 * events.size(), events_shape, 2),
            Ort::Value::CreateTensor(cpu, roi.data(), roi.size(), roi_shape, 1),
        };
        const char* input_names[] = {"events", "roi"};
        const char* output_names[] = {"word", "reason", "probabilities"};
        const auto outputs = session_.Run(Ort::RunOptions(), input_names, inputs, 2, output_names, 3);

        const int64_t word = *outputs[0].GetTensorData<int64_t>();
        const int64_t reason = *outputs[1].GetTensorData<int64_t>();
        if (word < 0) return {"", reasons_.at(reason), 0};
        return {words_.at(word), "", outputs[2].GetTensorData<float>()[word]};
    }

private:
    static Ort::SessionOptions create_options() {
        Ort::SessionOptions options;
        // ONNX Runtime would otherwise quantize layers that an INT8 bundle keeps in floating point.
        options.AddConfigEntry("session.disable_quant_qdq", "1");
        return options;
    }

    // The lines of one entry in the model's metadata.
    std::vector<std::string> read_metadata(const char* key) const {
        Ort::AllocatorWithDefaultOptions allocator;
        const auto value = session_.GetModelMetadata().LookupCustomMetadataMapAllocated(key, allocator);
        if (!value) throw std::runtime_error("the model takes no events; write it with `tvta onnx --from events`");
        std::istringstream text(value.get());
        std::vector<std::string> lines;
        for (std::string line; std::getline(text, line);) lines.push_back(line);
        return lines;
    }

    Ort::Env env_{ORT_LOGGING_LEVEL_ERROR};
    Ort::Session session_;
    std::vector<std::string> words_, reasons_;
};

// Reads the header `t,x,y,p`, and then one event a line.
std::vector<Event> read_csv(const std::string& path) {
    std::ifstream file(path);
    std::string header;
    if (!(file >> header)) throw std::runtime_error(path + ": cannot be read");
    if (header != "t,x,y,p") throw std::runtime_error(path + ": must start with the line t,x,y,p");
    std::vector<Event> events;
    while (!(file >> std::ws).eof()) {
        Event event;
        char comma;
        if (!(file >> event.t_us >> comma >> event.x >> comma >> event.y >> comma >> event.polarity))
            throw std::runtime_error(path + ": each line must contain four integers");
        events.push_back(event);
    }
    return events;
}

int main(int argc, char** argv) try {
    if (argc != 3 && argc != 7) throw std::runtime_error("usage: recognize MODEL.onnx WORD.csv [X Y WIDTH HEIGHT]");
    Region roi{};
    for (int index = 3; index < argc; ++index) roi[index - 3] = std::stoll(argv[index]);

    setenv("ORT_DISABLE_TELEMETRY", "1", 0);  // some builds of ONNX Runtime report their use to Microsoft
    Recognizer recognizer(argv[1]);
    const Prediction prediction = recognizer.predict(read_csv(argv[2]), roi);
    if (prediction.word.empty())
        std::cout << "(none: " << prediction.reason << ")\n";
    else
        std::cout << prediction.word << "  " << prediction.probability << '\n';
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
