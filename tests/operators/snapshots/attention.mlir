module {
  aie.device(npu1_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @command_8192_128(memref<8192xi8>, memref<32xi32>) attributes {link_with = "command_787b5aba0bfa.o"}
    func.func private @attention_begin(memref<32xi32>, memref<42496xi8>, i32) attributes {link_with = "queries_cd67afeeeb71.o"}
    func.func private @attention_note(memref<8192xi8>, memref<42496xi8>) attributes {link_with = "queries_cd67afeeeb71.o"}
    func.func private @attention_collect(memref<8192xi8>, memref<42496xi8>, i32) attributes {link_with = "queries_cd67afeeeb71.o"}
    func.func private @attention_arrange(memref<42496xi8>) attributes {link_with = "queries_cd67afeeeb71.o"}
    func.func private @attention_score(memref<8192xi8>, memref<42496xi8>) attributes {link_with = "products_cd67afeeeb71.o"}
    func.func private @attention_softmax(memref<42496xi8>) attributes {link_with = "softmax_cd67afeeeb71.o"}
    func.func private @attention_weigh(memref<8192xi8>, memref<42496xi8>) attributes {link_with = "products_cd67afeeeb71.o"}
    func.func private @attention_divide(memref<42496xi8>, memref<512xi8>) attributes {link_with = "softmax_cd67afeeeb71.o"}
    aie.objectfifo @keys_0(%tile_0_0, {%tile_0_2}, 1 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<8192xi8>>
    aie.objectfifo @values_0(%tile_0_0, {%tile_0_2}, 1 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<8192xi8>>
    aie.objectfifo @results_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<512xi8>>
    %buffer_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "command_0_2"} : memref<32xi32>
    %buffer_work_0_2 = aie.buffer(%tile_0_2) {sym_name = "work_0_2"} : memref<42496xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c0_i32 = arith.constant 0 : i32
      %c3 = arith.constant 3 : index
      %c8 = arith.constant 8 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @keys_0(Consume, 1) : memref<8192xi8>
        func.call @command_8192_128(%1, %buffer_command_0_2) : (memref<8192xi8>, memref<32xi32>) -> ()
        aie.objectfifo.release @keys_0(Consume, 1)
        func.call @attention_begin(%buffer_command_0_2, %buffer_work_0_2, %c0_i32) : (memref<32xi32>, memref<42496xi8>, i32) -> ()
        %2 = memref.load %buffer_command_0_2[%c0] : memref<32xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          %5 = aie.objectfifo.acquire @keys_0(Consume, 1) : memref<8192xi8>
          func.call @attention_note(%5, %buffer_work_0_2) : (memref<8192xi8>, memref<42496xi8>) -> ()
          aie.objectfifo.release @keys_0(Consume, 1)
        }
        %6 = memref.load %buffer_command_0_2[%c1] : memref<32xi32>
        %7 = arith.index_cast %6 : i32 to index
        scf.for %8 = %c0 to %7 step %c1 {
          %9 = aie.objectfifo.acquire @values_0(Consume, 1) : memref<8192xi8>
          func.call @attention_collect(%9, %buffer_work_0_2, %c0_i32) : (memref<8192xi8>, memref<42496xi8>, i32) -> ()
          aie.objectfifo.release @values_0(Consume, 1)
        }
        func.call @attention_arrange(%buffer_work_0_2) : (memref<42496xi8>) -> ()
        %10 = memref.load %buffer_command_0_2[%c3] : memref<32xi32>
        %11 = arith.index_cast %10 : i32 to index
        scf.for %12 = %c0 to %11 step %c1 {
          %13 = aie.objectfifo.acquire @keys_0(Consume, 1) : memref<8192xi8>
          func.call @attention_score(%13, %buffer_work_0_2) : (memref<8192xi8>, memref<42496xi8>) -> ()
          aie.objectfifo.release @keys_0(Consume, 1)
          func.call @attention_softmax(%buffer_work_0_2) : (memref<42496xi8>) -> ()
          %14 = aie.objectfifo.acquire @values_0(Consume, 1) : memref<8192xi8>
          func.call @attention_weigh(%14, %buffer_work_0_2) : (memref<8192xi8>, memref<42496xi8>) -> ()
          aie.objectfifo.release @values_0(Consume, 1)
        }
        %15 = memref.load %buffer_command_0_2[%c8] : memref<32xi32>
        %16 = arith.index_cast %15 : i32 to index
        scf.for %17 = %c0 to %16 step %c1 {
          %18 = aie.objectfifo.acquire @results_0(Produce, 1) : memref<512xi8>
          func.call @attention_divide(%buffer_work_0_2, %18) : (memref<42496xi8>, memref<512xi8>) -> ()
          aie.objectfifo.release @results_0(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 3072 : i32}
    aie.runtime_sequence(%arg0: memref<131072xi8>, %arg1: memref<40960xi8>) {
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 106496][1, 1, 1, 8192][0, 0, 0, 1]) {id = 0 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 14, 512][0, 0, 1024, 1]) {id = 4 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 1024][0, 0, 0, 1]) {id = 5 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 40960][1, 1, 128, 128][0, 0, 256, 1]) {id = 1 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 73728][1, 1, 128, 128][0, 0, 256, 1]) {id = 6 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 14, 512][0, 0, 1024, 1]) {id = 8 : i64, metadata = @results_0, issue_token = true} : memref<40960xi8>
      aiex.npu.dma_wait {symbol = @results_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 106496][1, 1, 1, 8192][0, 0, 0, 1]) {id = 2 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 512][1, 1, 14, 512][0, 0, 1024, 1]) {id = 7 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 1024][0, 0, 0, 1]) {id = 4 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 41088][1, 1, 128, 128][0, 0, 256, 1]) {id = 3 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 73856][1, 1, 128, 128][0, 0, 256, 1]) {id = 5 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 512][1, 1, 14, 512][0, 0, 1024, 1]) {id = 9 : i64, metadata = @results_0, issue_token = true} : memref<40960xi8>
      aiex.npu.dma_wait {symbol = @results_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 114688][1, 1, 1, 8192][0, 0, 0, 1]) {id = 0 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 14336][1, 1, 14, 512][0, 0, 1024, 1]) {id = 6 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 1024][0, 0, 0, 1]) {id = 7 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 40960][1, 1, 128, 128][0, 0, 256, 1]) {id = 1 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 73728][1, 1, 128, 128][0, 0, 256, 1]) {id = 4 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 14336][1, 1, 14, 512][0, 0, 1024, 1]) {id = 10 : i64, metadata = @results_0, issue_token = true} : memref<40960xi8>
      aiex.npu.dma_wait {symbol = @results_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 114688][1, 1, 1, 8192][0, 0, 0, 1]) {id = 2 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 14848][1, 1, 14, 512][0, 0, 1024, 1]) {id = 5 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 1024][0, 0, 0, 1]) {id = 6 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 41088][1, 1, 128, 128][0, 0, 256, 1]) {id = 3 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 73856][1, 1, 128, 128][0, 0, 256, 1]) {id = 7 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 14848][1, 1, 14, 512][0, 0, 1024, 1]) {id = 11 : i64, metadata = @results_0, issue_token = true} : memref<40960xi8>
      aiex.npu.dma_wait {symbol = @results_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 122880][1, 1, 1, 8192][0, 0, 0, 1]) {id = 0 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 28672][1, 1, 12, 512][0, 0, 1024, 1]) {id = 4 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 2048][0, 0, 0, 1]) {id = 5 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 40960][1, 1, 128, 128][0, 0, 256, 1]) {id = 1 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 73728][1, 1, 128, 128][0, 0, 256, 1]) {id = 6 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 28672][1, 1, 12, 512][0, 0, 1024, 1]) {id = 8 : i64, metadata = @results_0, issue_token = true} : memref<40960xi8>
      aiex.npu.dma_wait {symbol = @results_0}
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 122880][1, 1, 1, 8192][0, 0, 0, 1]) {id = 2 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 29184][1, 1, 12, 512][0, 0, 1024, 1]) {id = 7 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 2048][0, 0, 0, 1]) {id = 4 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 41088][1, 1, 128, 128][0, 0, 256, 1]) {id = 3 : i64, metadata = @keys_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 73856][1, 1, 128, 128][0, 0, 256, 1]) {id = 5 : i64, metadata = @values_0} : memref<131072xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 29184][1, 1, 12, 512][0, 0, 1024, 1]) {id = 9 : i64, metadata = @results_0, issue_token = true} : memref<40960xi8>
      aiex.npu.dma_wait {symbol = @results_0}
    }
  }
}
